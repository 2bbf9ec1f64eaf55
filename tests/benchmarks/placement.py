"""Print each workload's modelled input bill, as a share of no caching, over five seeds."""

import logging
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from rich.console import Console
from rich.table import Table

from tests.placement import workloads
from tests.placement.bills import bill, floor
from tests.support.redis import VARIABLE, RedisServer

SEEDS = range(5)


def measure(workload, seed, *, store=False, **options):
    logging.disable(logging.WARNING)
    requests = workloads.traffic(workload, seed)
    if store:
        with RedisServer() as server:
            adaptive = bill(requests, store=server.url, store_timeout=1, **options)
    else:
        adaptive = bill(requests, **options)
    return bill(requests, placement="fixed"), adaptive, floor(requests)


def main():
    every = (*workloads.PLAIN, workloads.mixed, *workloads.AWKWARD, *workloads.SUDDEN, *workloads.OUT_OF_REACH)
    rows = [(workload.__name__, workload, {}) for workload in every]
    rows += [
        ("mixed, 1,000 virtual keys", workloads.mixed, {"virtual_keys": 1000}),
        ("agent_loop, 4 workers", workloads.agent_loop, {"workers": 4}),
        ("mixed, 4 workers", workloads.mixed, {"workers": 4}),
    ]
    if os.environ.get(VARIABLE):
        rows.append(("mixed, 4 workers, a store", workloads.mixed, {"workers": 4, "store": True}))
    table = Table("Workload", "Fixed", "Adaptive", "Floor", "Adaptive / floor, worst seed", "Adaptive, worst seed")
    with ProcessPoolExecutor() as pool:
        started = [(name, pool.map(partial(measure, workload, **options), SEEDS)) for name, workload, options in rows]
        for name, results in started:
            bills = list(results)
            means = [statistics.mean(column) for column in zip(*bills, strict=True)]
            worst = max(adaptive / least for _, adaptive, least in bills), max(adaptive for _, adaptive, _ in bills)
            table.add_row(name, *(f"{figure:.3f}" for figure in (*means, *worst)))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
