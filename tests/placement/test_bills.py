"""The targets on one seed each. `nox -s placement` prints them over five."""

import subprocess
import sys

import pytest

from tests.placement import workloads
from tests.placement.bills import bill, floor


def each(some):
    return pytest.mark.parametrize("workload", some, ids=lambda workload: workload.__name__)


@pytest.fixture(scope="module")
def mixed():
    requests = workloads.traffic(workloads.mixed, 0)
    return requests, floor(requests)


@each(workloads.PLAIN + workloads.AWKWARD)
def test_the_bill_is_near_the_floor_and_no_more_than_without_caching(workload):
    requests = workloads.traffic(workload, 0)
    least = floor(requests)
    assert 0.99 * least <= bill(requests) <= min(1.10 * least, 1.02)


@each(workloads.OUT_OF_REACH)
def test_where_the_floor_is_out_of_reach_it_matches_the_better_simple_policy(workload):
    requests = workloads.traffic(workload, 0)
    assert bill(requests) <= 1.05 * min(1, bill(requests, placement="fixed"))


def test_mixed_traffic_under_virtual_keys_is_within_five_percent_of_the_floor(mixed):
    requests, least = mixed
    assert bill(requests, virtual_keys=1000) <= 1.05 * least


def test_four_workers_that_share_a_store_do_as_well_as_one(mixed, redis_server):
    requests, least = mixed
    alone = bill(requests)
    assert alone <= 1.05 * least
    assert bill(requests, workers=4, store=redis_server.url, store_timeout=30) <= 1.02 * alone


def test_four_workers_without_a_store_keep_marking_an_agents_turns():
    requests = workloads.traffic(workloads.agent_loop, 0)
    assert bill(requests, workers=4) <= 1.05 * bill(requests, placement="fixed")


def test_the_referee_agrees(shared):
    table = subprocess.check_output([sys.executable, "-B", shared / "referee" / "score.py"], text=True)
    rows = {name: [float(share) for share in shares] for name, *shares in map(str.split, table.splitlines()[1:])}
    assert [rows[name][1] for name in ("agent_loop", "shuffled_tools")] == pytest.approx([0.16, 0.16], abs=0.01)
    for name, (_, _, adaptive, least) in rows.items():
        assert adaptive <= min((1.05 if name == "mixed" else 1.10) * least, 1.02), name
