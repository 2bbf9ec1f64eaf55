"""The arguments of `check`."""

from ..arguments import Commands, add_json_flag
from .dialects import DIALECTS


def add_command(commands: Commands) -> None:
    check = commands.add_parser(
        "check",
        help="find out whether caching works at your endpoint",
        description="Send a few small requests with a fresh random prefix, and tell from the provider's own usage "
        "whether it is written and read back. It first says what that costs, and asks.",
        epilog="The key comes from the variable that the API's own SDK reads, such as ANTHROPIC_API_KEY or "
        "OPENAI_API_KEY. The exit status is 0 if caching works, 1 if not, and 2 for trouble.",
    )
    check.add_argument("--url", required=True, help="the base URL of the provider or gateway, with or without /v1")
    check.add_argument("--model", required=True, help="the model, as that endpoint names it")
    check.add_argument(
        "--api", choices=DIALECTS, metavar="API", help=f"one of {', '.join(DIALECTS)} (default: by the model)"
    )
    check.add_argument("--yes", action="store_true", help="send without asking")
    check.set_defaults(module=".check.command", extra="check")
    add_json_flag(check)
