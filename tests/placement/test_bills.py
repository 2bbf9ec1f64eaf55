"""The targets, on two seeds of each workload. `nox -s placement` prints the bills over five."""

import pytest

from tests.placement import referee, workloads
from tests.placement.bills import bill, floor


def each(some):
    """The second seed goes round, so that the cases cover all five."""
    cases = [(workload, seed) for index, workload in enumerate(some) for seed in (0, 1 + index % 4)]
    return pytest.mark.parametrize(("workload", "seed"), cases, ids=lambda value: getattr(value, "__name__", value))


@pytest.fixture(scope="module")
def mixed():
    """The requests, and their bill under 1,000 virtual keys."""
    requests = workloads.traffic(workloads.mixed, 0)
    return requests, bill(requests, virtual_keys=1000)


@each(workloads.PLAIN + workloads.AWKWARD)
def test_the_bill_is_near_the_floor_and_no_more_than_without_caching(workload, seed):
    requests = workloads.traffic(workload, seed)
    least = floor(requests)
    assert 0.99 * least <= bill(requests) <= min(1.10 * least, 1.02)


@each(workloads.SUDDEN)
def test_traffic_that_starts_all_at_once_is_learned_from_in_time(workload, seed):
    requests = workloads.traffic(workload, seed)
    assert bill(requests) <= min(1.15 * floor(requests), 1.04)


@each([workloads.random_pauses, workloads.passing_note, workloads.mended_fan_out])
def test_where_the_floor_is_out_of_reach_it_matches_the_fixed_markers(workload, seed):
    requests = workloads.traffic(workload, seed)
    assert bill(requests) <= 1.05 * min(1, bill(requests, placement="fixed"))


@each([workloads.parallel_cold, workloads.random_reuse, workloads.rare_job])
def test_where_the_fixed_markers_lose_money_it_matches_no_markers(workload, seed):
    assert bill(workloads.traffic(workload, seed)) <= 1.05


@pytest.mark.parametrize("workload", workloads.MARKING_CLIENTS)
def test_completing_a_clients_markers_comes_near_the_floor(workload):
    requests = workloads.traffic(workload, 0)
    assert bill(requests, client_markers="complete") <= 1.10 * floor(requests)


def test_mixed_traffic_under_virtual_keys_is_within_five_percent_of_the_floor(mixed):
    requests, in_one_process = mixed
    assert in_one_process <= 1.05 * floor(requests)


def test_four_workers_that_share_a_store_do_as_well_as_one(mixed, redis_server):
    requests, in_one_process = mixed
    assert bill(requests, workers=4, store=redis_server.url, store_timeout=30) <= 1.02 * in_one_process


@pytest.mark.parametrize(("workload", "most"), [(workloads.agent_loop, 1.05), (workloads.slow_chat, 1.40)])
def test_four_workers_without_a_store_keep_marking_turns(workload, most):
    requests = workloads.traffic(workload, 0)
    assert bill(requests, workers=4) <= most * floor(requests)


def test_the_referee_agrees(shared):
    """It has its own workloads, and its own model of the provider."""
    score, billing = referee.script(shared, "score"), referee.script(shared, "billing")
    traffic = score.traffic(score.workloads.WORKLOADS, 0)
    del traffic["mixed"]  # the same requests again
    for name, requests in traffic.items():
        assert score.middleware()(requests) <= (1.03 if name == "one_shot" else 1.10) * billing.floor(requests), name
    shuffled = traffic["shuffled_tools"]
    assert score.middleware(placement="fixed")(shuffled) / score.uncached(shuffled) == pytest.approx(0.16, abs=0.01)
