"""The arguments of `explain`."""

from ..arguments import Commands, add_json_flag
from ..calls import API_NAMES


def add_command(commands: Commands) -> None:
    explain = commands.add_parser(
        "explain",
        help="show where two requests diverge, and what that costs",
        description="Show where request B stops sharing a cacheable prefix with request A, what that costs, "
        "and whether the middleware would absorb it.",
        epilog="The exit status is 0 if B has the same prefix as A or extends it, 1 if they differ, and 2 for trouble.",
    )
    explain.add_argument(
        "a", metavar="A.json", help="the earlier request: a file, - for standard input, or LOG#N for an entry"
    )
    explain.add_argument("b", metavar="B.json", help="the later one")
    explain.add_argument(
        "--api",
        choices=API_NAMES,
        metavar="API",
        help=f"one of {', '.join(API_NAMES)} (default: worked out from the bodies)",
    )
    explain.set_defaults(module=".explain.command", extra="cli")
    add_json_flag(explain)
