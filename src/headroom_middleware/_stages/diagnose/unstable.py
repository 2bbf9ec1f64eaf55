"""Add the loss that no prefix shows: text that was sent before, behind or beside something that varies."""

from msgspec.structs import replace

from ..._model.diagnosis import Diagnosis
from ..._model.repeats import Variation
from . import advice, remedies
from .case import ROUGH, Case
from .causes import not_marked

_LEAST_LOSS = 512  # tokens, where the host has no minimum
_LEAST_LOST_HISTORY = 128


def with_repeats(case: Case, diagnosis: Diagnosis) -> Diagnosis:
    """`diagnosis` is what the prefix alone shows."""
    recall, repeats = case.decision.recall, case.repeats
    chain, variation = recall.chain, repeats.variation
    if diagnosis.cause in ("drift", "below_minimum"):
        return diagnosis
    blamed = diagnosis.tokens_lost or 0
    common = (
        min(repeats.size, chain.size_before(min(variation.position, len(chain.blocks)))) if variation else repeats.size
    )
    unread = max(0, case.tokens(repeats.size) - case.read)
    unstable = min(unread, _tokens_in_the_way(case, variation, repeats.size - common)) if variation else 0
    least = max(case.minimum(), _LEAST_LOSS)
    if variation and variation.position >= chain.head and chain.prompt.history.turn_ends:
        least = max(case.minimum() - case.read, case.block_size(), _LEAST_LOST_HISTORY)  # it recurs with every turn

    uncovered = _uncovered(case, common)
    if diagnosis.cause == "not_marked" and uncovered > blamed:
        diagnosis, blamed = replace(diagnosis, tokens_lost=uncovered), uncovered
    if not blamed:
        if uncovered >= max(least, unstable):
            return not_marked(
                case, case.decision.plan.chooser, uncovered, case.tokens(repeats.first_returns), repeats.age
            )
        if variation and unstable >= least:
            return _placed(case, variation, Diagnosis(case.outcome, "unstable_prefix"), unstable + uncovered)
        return diagnosis

    # The cause stands. The place and the remedy are those of the larger part.
    lost = max(blamed, unread) if unstable >= least else blamed
    is_larger = lost > 2 * blamed or (diagnosis.remedy == "none" and 2 * unstable >= lost)
    if variation and unstable >= least and is_larger:
        placed = _placed(case, variation, diagnosis, lost)
        share = min(1.0, unread / lost)
        return replace(placed, recoverable=placed.recoverable * share)
    return diagnosis


def _tokens_in_the_way(case: Case, variation: Variation, size: int) -> int:
    """Of the repeated bytes from the varying block on, those that the variation keeps from being read."""
    if case.decision.recall.chain.rules.style != "automatic":
        return case.tokens(size)
    # Such a cache reads into a block, up to the change, unless that leaves less than its minimum.
    behind = case.tokens(size - variation.ahead)
    return behind if case.read or behind <= case.block_size() else case.tokens(size)


def _uncovered(case: Case, common: int) -> int:
    """The unread tokens of a common prefix that runs past the last link that we had kept."""
    recall = case.decision.recall
    if recall.chain.rules.style == "automatic" or common <= recall.chain.size_before(recall.sent_blocks):
        return 0
    tokens = case.tokens(common)
    return tokens - case.read if case.read < ROUGH * tokens else 0


def _placed(case: Case, variation: Variation, diagnosis: Diagnosis, lost: int) -> Diagnosis:
    repeats, remedy = case.repeats, remedies.for_variation(case, variation, lost)
    chain, first_returns, new = case.decision.recall.chain, case.tokens(repeats.first_returns), 0
    turns = len(chain.prompt.history.turn_ends)
    if turns and variation.position >= chain.head:
        # A sound conversation writes each turn as it comes, its last too. Only its opening is yet to be paid for.
        first_returns, new = first_returns if turns == 1 else 0, max(0, case.input - case.read - lost)
    return replace(
        diagnosis,
        tokens_lost=lost,
        advice=advice.for_variation(variation, remedy),
        path=variation.path,
        line=variation.line,
        remedy=remedy,
        recoverable=case.recoverable(lost, first_returns, repeats.age, variation.position, new),
    )
