"""Real SGLang, speculating on the CPU. SmolLM2 is its own drafter."""

import asyncio
from collections import Counter

import pytest

from tests.support.project import Project, cli
from tracemill.client.backends.http import Http
from tracemill.recipe.connections import Connections
from tracemill.recipe.evaluating import Order
from tracemill.steps.evaluate import evaluate

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sglang")]

PROMPTS = ["Why is the sky blue?", "Name three fruits.", "Go on with this: " + "One day a fox met a crow. " * 26]


def test_an_evaluation_adds_up_to_the_servers_own_counters(tmp_path, smol, monkeypatch):
    answers, call = [], Http.call

    async def noted(self, path, body, timeout):
        answer = await call(self, path, body, timeout)
        if path == "/generate" and not body["rid"].startswith("preflight"):
            answers.append(answer["meta_info"])
        return answer

    monkeypatch.setattr(Http, "call", noted)
    project = Project(tmp_path, smol).prompts(PROMPTS)
    project.set(server={"launch": {"device": "cpu"}}, sampling={"max_new_tokens": 32, "temperature": 0.7})
    evaluation = evaluate(project.recipe, Order(drafter=smol, seconds=0), Connections())

    names = ("spec_verify_ct", "spec_num_correct_drafts", "spec_num_proposed_drafts", "completion_tokens")
    steps, accepted, proposed, tokens = (sum(answer.get(name, 0) for answer in answers) for name in names)
    overall = evaluation.overall
    assert (overall.replies, overall.steps, overall.accepted) == (3, steps, accepted)
    assert overall.length.value == pytest.approx(1 + accepted / steps) and overall.length.value > 1.5
    assert sum(each.accepted.value for each in evaluation.by_position) / 3 == pytest.approx(accepted / proposed)
    # A request's first token takes no step, and its last step may accept up to three drafts too many.
    assert 0 <= steps + accepted - (tokens - len(answers)) <= 3 * len(answers)
    assert list(evaluation.by_context) == ["0 to 255", "256 to 511"]
    assert "No server is running" in cli("server", "status")


@pytest.mark.lengthy
@pytest.mark.parametrize("more", [{}, {"top_p": 0.8}])
def test_speculated_tokens_have_the_distribution_of_plain_ones(tmp_path, smol, more):
    """A request's first token is drawn plainly, and its second by the step that verifies a draft."""
    project = Project(tmp_path, smol).set(server={"launch": {"device": "cpu", "drafter": smol}})
    url = cli("server", "start", project.path).split(" is served at ")[1].split()[0]
    opening, draws = [25519, 1924, 42, 4052, 28, 260], 400

    async def drawn(ids, tokens):
        sampling = {"max_new_tokens": tokens, "temperature": 1, "top_k": 4, "ignore_eos": True} | more
        async with Http(url, key) as http:
            bodies = [{"input_ids": ids, "sampling_params": sampling}] * draws
            answers = await asyncio.gather(*(http.call("/generate", body, None) for body in bodies))
        return [tuple(answer["output_ids"]) for answer in answers]

    key = cli("server", "key").strip()
    pairs = asyncio.run(drawn(opening, 2))
    seconds = Counter(first for first, _ in set(pairs))  # after some first tokens, top_p leaves only one
    ((first, _),) = Counter(first for first, _ in pairs if seconds[first] > 1).most_common(1)
    speculated = Counter(second for before, second in pairs if before == first)
    plain = Counter(token for (token,) in asyncio.run(drawn([*opening, first], 1)))
    print(speculated, plain)
    assert len(plain) > 1 and speculated.keys() <= plain.keys()
    share = speculated.total() / (speculated.total() + plain.total())
    both = speculated + plain
    chi_squared = sum(
        (speculated[id_] - share * count) ** 2 / (count * share * (1 - share)) for id_, count in both.items()
    )
    assert chi_squared < 16.3  # which three degrees of freedom pass 999 times in 1,000
