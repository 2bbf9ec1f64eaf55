"""`nox` runs lint, types and tests. `nox --list` shows the other sessions."""

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "tests"]
nox.options.default_venv_backend = "uv|virtualenv"

PROJECT = nox.project.load_toml("pyproject.toml")
EVERYTHING = ".[demo,redis]"


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def install_for_tests(session: nox.Session, *more: str) -> None:
    session.install("-e", EVERYTHING, *group("tests"), *more)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code."""
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """Run strict mypy on the source."""
    session.install("-e", EVERYTHING, *group("types"))
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests."""
    install_for_tests(session)
    session.run("pytest", "-n", "auto", "--maxprocesses", "4", *session.posargs)
