"""A server that speculates must be shown to sample."""

import math

import numpy as np
import pytest

from tests.support.project import not_in_ci
from tests.support.routers import ROUTERS, router_before
from tracemill.client.preflight import speculation
from tracemill.client.preflight.speculation import Tally
from tracemill.errors import FatalError

EAGLE = {"speculative_algorithm": "EAGLE3"}
SERVERS = {
    "sglang": {"flags": EAGLE},
    "deterministic": {"flags": EAGLE | {"enable_deterministic_inference": True}},
    "router": {"flavor": "router"},
    "vllm": {"flavor": "vllm"},
}
GREEDY = r"'sampling': 0 of \d+ tokens within replies are not the likeliest.*without speculative decoding"


def finding(project):
    return next(check for check in project.manifest.servers[-1].preflight if check.name == "sampling")


@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_that_verifies_greedily_gets_no_prompt_until_it_samples(project_for, kind):
    project, server = project_for("qwen3", greedy=1, **SERVERS[kind])
    with pytest.raises(FatalError, match=GREEDY):
        project.run()
    assert not server.requests
    server.b.greedy = 0
    project.run()
    assert finding(project).status == "passed" and "drawn one by one" in finding(project).detail


@pytest.mark.parametrize("package", ROUTERS)
def test_a_real_router_does_not_hide_a_greedy_server(project, server, package):
    server.b.greedy = 1  # and the flags that smg passes on are those of a server that doesn't speculate
    with router_before(server.url, package) as url, pytest.raises(FatalError, match=GREEDY):
        project.set(server={"urls": [url]}).run()


def test_greedy_verification_is_right_only_while_no_source_samples(project_for):
    project, _ = project_for("qwen3", greedy=1, flags=EAGLE)
    project.set(sampling={"temperature": 0}).run()
    assert finding(project).status == "not checked"
    with pytest.raises(FatalError, match=GREEDY):
        project.set(sources=[{"path": "set.jsonl", "sampling": {"temperature": 0.7}}]).run()


def test_sampling_that_a_speculating_sglang_would_not_follow_is_refused(project_for):
    project, server = project_for("qwen3", flags=EAGLE | {"version": "0.5.23"})
    with pytest.raises(FatalError, match="can't speculate with min_p"):
        project.set(sampling={"min_p": 0.05}).run()
    with pytest.raises(FatalError, match="applies penalties only roughly"):
        project.set(sampling={"min_p": 0, "presence_penalty": 1.5, "temperature": 0}).run()
    server.b.flags = EAGLE
    assert project.run().kind == "published"


def simulated(starts, *, chance=(0.15, 1.0), greedy=0.0, noise=0.0):
    """The verdicts on so many starts, for a model whose chance of departing from its likeliest token is in a range.

    The chance is the lower end after a token that was the likeliest, so the places depend on each other. `noise` is
    how often a near tie gives a greedy step another token than it gives a request at temperature 0.
    """
    random, tallies, verdicts = np.random.default_rng(0), [Tally() for _ in range(starts)], []
    while tallies:
        size = len(tallies)
        made, places = np.ones(size, bool), []
        for _ in range(speculation._PLACES):
            departs = np.where(made, random.uniform(*chance, size), chance[0])
            made = random.random(size) < np.where(random.random(size) < greedy, noise, departs)
            places.append([made, random.random(size) < departs, np.zeros(size, bool)])
        for tally, own in zip(tallies, np.transpose(places, (2, 0, 1)), strict=True):
            tally.add(own.tolist())
        found = [tally.verdict() for tally in tallies]
        verdicts += [each[0] for each in found if each]
        tallies = [tally for tally, each in zip(tallies, found, strict=True) if each is None]
    return verdicts.count("failed") / starts


@pytest.mark.parametrize("chance", [(0.5, 0.5), (0.15, 0.75), not_in_ci((0.15, 0.15))], ids=str)
@pytest.mark.parametrize("starts", [20_000, not_in_ci(500_000)])
def test_a_sound_server_is_refused_less_than_once_in_ten_thousand_starts(chance, starts):
    refused = simulated(starts, chance=chance)
    print(f"{refused * starts:.0f} of {starts} refused")
    assert refused < 1 / 10_000


def test_the_odds_bound_the_refusals_also_where_those_are_common_enough_to_count(monkeypatch):
    monkeypatch.setattr(speculation, "_ODDS_TO_REFUSE", 20)
    assert 1 / 400 < simulated(5000, chance=(0.5, 0.5)) < 1 / 20


def test_the_two_ways_to_be_refused_add_up_to_the_bound():
    mean, most = speculation._MOST_PLACES / 7, speculation._ENOUGH_DEPARTURES - 1
    chernoff = math.exp(most - mean) * (mean / most) ** most
    assert 1 / speculation._ODDS_TO_REFUSE + chernoff < 1 / 19_000


@pytest.mark.parametrize(("noise", "least"), [(0, 1), (0.03, 0.995)])
def test_a_greedy_server_is_refused_also_if_its_arithmetic_varies(noise, least):
    assert simulated(2000, chance=(0.4, 0.75), greedy=1, noise=noise) >= least


def test_a_server_that_never_varies_proves_nothing_and_is_refused():
    assert simulated(1, chance=(0, 0)) == 1
