"""The command as a process of its own."""

import subprocess
import sys

from tests.support.servers import isolated_environment


def start(*arguments, prelude="", stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, **variables):
    script = f"import sys; {prelude}\nfrom headroom_middleware._cli.main import main; sys.exit(main())"
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=isolated_environment(PYTHONUTF8="1", **variables),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=stderr,
        encoding="utf-8",
    )


def run(*arguments, piped=b"", **options):
    with start(*arguments, stdin=subprocess.PIPE, **options) as process:
        process.stdin.buffer.write(piped)
        output, errors = process.communicate()
    return process.returncode, output, errors
