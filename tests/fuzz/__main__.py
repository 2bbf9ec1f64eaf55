"""Fuzz the request splice and the response readers with atheris, through the WSGI middleware.

The shortest input for each kind of failure is kept. To repeat one: TARGETS[name]()(its bytes).
"""

import argparse
import logging
import multiprocessing
import random
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

from tests.fuzz.mutations import mutate_json

NAMES = ("requests", "responses")


def fuzz(name, options, folder):
    """Does not return: libFuzzer ends the process."""
    with atheris.instrument_imports(include=["headroom_middleware"], exclude=["headroom_middleware._cli"]):
        from tests.fuzz.targets import TARGETS
    logging.disable(logging.WARNING)
    target, corpus = TARGETS[name](), folder / name
    corpus.mkdir()
    for at, seed in enumerate(target.seeds()):
        (corpus / str(at)).write_bytes(seed)

    def run(data):
        try:
            target(data)
        except Exception as error:  # go on, so that one fault does not hide the next
            kind = re.sub(r"[\W\d]+", "-", f"{type(error).__name__} {error}")[:100]
            kept = folder / f"failure-{name}-{kind}"
            if not kept.exists() or len(data) < kept.stat().st_size:
                kept.write_bytes(data)

    def mutate(data, max_size, seed):
        chance = random.Random(seed)
        if chance.random() < 0.5:
            with suppress(ValueError, RecursionError):
                return (data[:1] + mutate_json(data[1:], chance))[:max_size]
        return atheris.Mutate(data, max_size)

    flags = [
        f"-max_total_time={options.seconds}",
        f"-seed={options.seed}",
        f"-artifact_prefix={folder}/failure-{name}-",
    ]
    flags += ["-max_len=8192", "-timeout=30", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([name, str(corpus), *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seconds", type=int, default=120, help="for each target (default: 120)")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be 1 or more")  # to libFuzzer, 0 is for ever

    folder, stopped = Path(tempfile.mkdtemp(prefix="headroom-fuzz-")), False
    for name in options.targets:
        print(f"Fuzzing {name} for {options.seconds} s", flush=True)
        process = multiprocessing.get_context("fork").Process(target=fuzz, args=(name, options, folder))
        process.start()
        process.join()
        stopped |= process.exitcode != 0
    failures = sorted(folder.glob("failure-*"))
    print(*failures, f"{len(failures)} kinds of failure; the inputs are in {folder}", sep="\n")
    return 1 if failures or stopped else 0


if __name__ == "__main__":
    sys.exit(main())
