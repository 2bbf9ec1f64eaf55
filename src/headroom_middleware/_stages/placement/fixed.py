"""The four fixed positions."""

from ..._model.chain import Chain
from ..._model.plan import Wish


def fixed_wishes(chain: Chain, stable_history: int) -> list[Wish]:
    """The most useful first."""
    wishes = [Wish(chain.tail, "end of the latest user message")]
    if chain.head > chain.system_start:
        wishes.append(Wish(chain.head - 1, "end of the system prompt"))
    if chain.system_start:
        wishes.append(Wish(0, "end of the tools"))
    history = chain.prompt.history
    stable = len(history.messages) - 1 - stable_history
    if stable >= history.leading:
        wishes.append(Wish(chain.head + history.messages[stable].blocks_end - 1, "end of the stable history"))
    return wishes
