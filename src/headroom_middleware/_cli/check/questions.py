"""What the providers' documents leave open, settled with one request each. No answer changes the verdict."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..messages import Trouble, counted
from .dialects import DIALECTS
from .endpoint import Endpoint, Refusal
from .rounds import Round


@dataclass(frozen=True, slots=True)
class Answer:
    answer: bool | None  # None if it could not be settled
    detail: str


def _string_shares_entry(endpoint: Endpoint, last: Round) -> Answer:
    if not DIALECTS[endpoint.api].takes_strings:
        return Answer(None, "This API has only blocks.")
    probe = last.recipe.probe(last.prefix, len(last.counts))
    respelled = last.prefix if isinstance(probe.system, tuple) else (last.prefix,)
    counts = endpoint.send(replace(probe, system=respelled))
    if last.has_read(counts):
        return Answer(True, "A system prompt was read back in the other spelling.")
    if counts.input is None:
        return Answer(None, "The answer had no usage.")
    return Answer(False, "The other spelling missed. If your clients use both, set respell_strings=False.")


def _split_counts_the_same(endpoint: Endpoint, last: Round) -> Answer:
    cut = last.prefix.rindex("\n") + 1
    whole = last.recipe.probe(last.prefix, len(last.counts) - 1)
    split = endpoint.send(replace(whole, system=(last.prefix[:cut], last.prefix[cut:]))).input
    before = last.counts[-1].input
    if split is None or before is None:
        return Answer(None, "The answer had no usage.")
    if split == before:
        return Answer(True, f"A system prompt counts {split:,} tokens whole and cut at a newline.")
    difference = f"{counted(abs(split - before), 'token')} {'more' if split > before else 'fewer'}"
    return Answer(False, f"Cut at a newline, it counts {difference}. Under split_text the model sees that change.")


def _hour_accepted(endpoint: Endpoint, last: Round) -> Answer:
    if last.recipe.marker != "claude":
        return Answer(None, "Only Claude's markers take it.")
    try:
        counts = endpoint.send(replace(last.recipe.probe(last.recipe.fresh_prefix(), 0), marker="claude_hour"))
    except Refusal as refusal:
        return Answer(False, f'Set max_ttl="5m". {refusal}')
    if counts.written_for_an_hour:
        return Answer(True, f"{counted(counts.written_for_an_hour, 'token')} were written for an hour.")
    if counts.written_for_an_hour == 0 or counts.written == 0:
        return Answer(False, 'It was not refused, but nothing was written for an hour. Set max_ttl="5m".')
    return Answer(True, "It was not refused, but the usage does not say for how long it was written.")


# The hour comes last, since its new prefix may push the other out of a small cache.
QUESTIONS: dict[str, Callable[[Endpoint, Round], Answer]] = {
    "string_shares_entry": _string_shares_entry,
    "split_counts_the_same": _split_counts_the_same,
    "hour_accepted": _hour_accepted,
}


def settle(endpoint: Endpoint, last: Round) -> dict[str, Answer]:
    answers = {}
    for name, question in QUESTIONS.items():
        try:
            answers[name] = question(endpoint, last)
        except Trouble as trouble:
            answers[name] = Answer(None, str(trouble))
    return answers
