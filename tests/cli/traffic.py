"""One conversation, which the tests log in many ways."""

import json

from tests.emulator.bodies import assistant, claude, user, words

START = 1_790_000_000
RULES = "Größe " + words(2000)


def conversation(build=claude, turns=4, **fields):
    messages = [user(RULES)]
    for turn in range(turns):
        yield build(*messages, **fields)
        messages += [assistant(f"answer {turn}"), user(words(500))]


BODIES = list(conversation())
TIMES = [START, START + 60, START + 120, START + 5000]  # the last comes after any lifetime
ROWS = [{"time": time, "request": body} for time, body in zip(TIMES, BODIES, strict=True)]


def jsonl(rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)}\n" for row in rows)


def figures(ran):
    return {key: ran.json[key] for key in ("requests", "cost", "share", "losses", "skipped")}
