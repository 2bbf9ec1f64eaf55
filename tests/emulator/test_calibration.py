"""How well the emulated provider agrees with the usage that real ones were recorded reporting."""

import pytest

from tests.emulator.calibration import agreements, compare, recorded_rows, table_rows
from tests.support.servers import ROOT


@pytest.fixture(scope="module")
def compared(shared):
    return compare(recorded_rows(shared))


@pytest.fixture(scope="module")
def found(compared):
    return agreements(compared[0])


def test_the_published_table_is_what_the_recordings_give(found):
    published = (ROOT / "docs" / "emulator.md").read_text().splitlines()
    assert [row for row in table_rows(found) if row not in published] == []


def test_what_a_real_provider_took_is_not_refused(compared):
    # But once: OpenRouter takes a marker on a part of a tool message. LiteLLM, which the model follows, nests it.
    assert [(host, "within `tool_result.content`" in why) for host, why in compared[1]] == [("openrouter.ai", True)]


def test_claude_agrees_closely_since_placement_rests_on_it(found):
    claude = found["Claude, from Anthropic"]
    assert claude.requests >= 80
    assert claude.same_verdict >= 0.95 * claude.requests
    assert claude.modelled_read == pytest.approx(claude.real_read, abs=0.03)
    assert claude.modelled_written == pytest.approx(claude.real_written, abs=0.03)
    assert claude.tokens == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("provider", "tolerance"),
    [("Claude, from Anthropic", 0.04), ("Claude, from Bedrock and gateways", 0.13), ("GPT-5.6", 0.01)],
)
def test_where_writes_are_chosen_each_request_reads_and_writes_the_same_share(compared, provider, tolerance):
    """Of those that are cached on both sides. The others differ on whether the prompt reaches the minimum."""
    both = [each for each in compared[0] if each.provider == provider and any(each.real.verdict)]
    both = [each for each in both if any(each.modelled.verdict)]
    assert len(both) >= 6
    for each in both:
        real, modelled = ((side.read / side.prompt, side.written / side.prompt) for side in (each.real, each.modelled))
        assert modelled == pytest.approx(real, abs=tolerance), each


def test_a_real_hit_on_an_older_gpt_is_as_deep_as_the_modelled_one(compared):
    hits = [each for each in compared[0] if each.provider == "GPT before 5.6" and each.real.read and each.modelled.read]
    assert len(hits) >= 20
    for each in hits:
        assert each.modelled.read / each.modelled.prompt == pytest.approx(each.real.read / each.real.prompt, abs=0.15)
