"""Print the loss that the spans report beside the modelled one: python -m tests.benchmarks.waste [SEED [WORD ...]]."""

import logging
import sys
from functools import partial

from tests.diagnosis.patterns import PATTERNS
from tests.support.harness import Gateway

REQUESTS = 90


def main(seed="0", *words):
    logging.disable(logging.WARNING)
    print(f"{'':48}{'lost':>7}{'said':>7}{'ratio':>7}{'mended':>7}  place and remedy")
    for pattern in PATTERNS:
        if words and not any(word in str(pattern) for word in words):
            continue
        runs = (pattern.run(partial(Gateway, "wsgi"), seed, faulty, REQUESTS) for faulty in (True, False))
        (faulty_bill, losses), (mended_bill, false_losses) = runs
        lost, said = faulty_bill - mended_bill, losses.total()
        figures = f"{lost:7.3f}{said:7.3f}{said / lost:7.2f}{false_losses.total():7.3f}"
        print(f"{pattern!s:48}{figures}  {' '.join(map(str, losses.most_common(1)[0][0]))}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
