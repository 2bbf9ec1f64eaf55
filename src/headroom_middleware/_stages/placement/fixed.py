"""The four fixed positions."""

from ..._model.chain import Chain
from .marker import Wish


def fixed_wishes(chain: Chain, stable_history: int) -> list[Wish]:
    """The most useful first."""
    wishes: list[Wish] = [(chain.tail, "end of the latest user message", None)]
    if chain.head > chain.system_start:
        wishes.append((chain.head - 1, "end of the system prompt", None))
    if chain.system_start:
        wishes.append((0, "end of the tools", None))
    history = chain.prompt.history
    stable = len(history.messages) - 1 - stable_history
    if stable >= history.leading:
        wishes.append((chain.head + history.messages[stable].blocks_end - 1, "end of the stable history", None))
    return wishes
