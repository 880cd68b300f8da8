"""`tracemill evaluate`, against servers whose true acceptance and speed are known."""

import json
import re
import threading

import pytest
import yaml

from tests.support.drafters import scripted_drafter, speculating, true_length
from tests.support.pages import page, text_in
from tests.support.project import Project, cli, last_user_turn, questions, wait_for
from tracemill.dataset.evaluations import Estimate, Speed, all_evaluations
from tracemill.dataset.versions.reader import open_version
from tracemill.errors import Stopped, UsageError
from tracemill.recipe.connections import Connections
from tracemill.recipe.evaluating import Order
from tracemill.steps.evaluate import evaluate, speed
from tracemill.steps.evaluate.advice import whether_to_generate
from tracemill.steps.evaluate.report import report

WORDS = " ".join(str(n**3) for n in range(40))


def long_reply(text):
    return f"<think>\nThinking of {WORDS}\n</think>\n\nThe answer is {WORDS[::-1]}." if "Question" in text else None


def evaluated(project, drafter="/v1", seconds=0, **order):
    return evaluate(project.recipe, Order(drafter=drafter, seconds=seconds, **order), Connections())


def asked(server):
    return {found for request in server.requests for found in re.findall(r"Question \w+", request["text"])}


def is_near(estimate, truth):
    return abs(estimate.value - truth) < 2 * estimate.margin < 0.5


@pytest.fixture
def published(project, serve):
    """A data set with a validation split, attached to a server that has a drafter."""
    project.prompts(questions(60)).set(output={"validation_share": 0.25}).run()
    server = serve(**speculating("/v1", 0.5))
    return project.attach(server), server


def test_it_sends_the_validation_split_and_stores_nothing_but_figures(published):
    project, server = published
    before = project.storage.list("")
    evaluation = evaluated(project)
    assert asked(server) == set(map(last_user_turn, project.rows("data/validation")))
    assert evaluation.prompts["set"].origin == "validation" and evaluation.version == project.manifest.version
    after = project.storage.list("")
    (new,) = after.keys() - before.keys()
    assert new.startswith(f"evaluations/{evaluation.version}/") and after.items() > before.items()
    assert all_evaluations(project.storage) == [evaluation] and b"Question" not in project.storage.get(new)
    assert project.run().kind == "unchanged"


def test_without_a_split_it_sends_unused_rows_but_none_with_a_question_that_was_trained_on(project, serve):
    reworded = [{"messages": [{"role": "system", "content": "Hm."}, {"role": "user", "content": "question  1"}]}]
    project.prompts([*questions(10), *reworded, *questions(3, start=10)])
    project.set(sources=[{"path": "set.jsonl", "limit": 10}]).run()
    server = serve(**speculating("/v1", 0.5))
    assert evaluated(project.attach(server)).prompts["set"].sent == 3
    assert asked(server) == set(questions(3, start=10))

    project.set(sources=[{"path": "set.jsonl", "limit": 10, "system": {"replace": "Be brief."}}])
    assert evaluated(project).prompts["set"].sent == 3  # though no prompt is as it was published


def test_rows_that_an_earlier_version_trained_on_are_unseen_only_if_the_user_says_so(project, serve):
    project.prompts(questions(40)).run()
    project.set(output={"validation_share": 0.25}).run()
    server = serve(**speculating("/v1", 0.5))
    with pytest.raises(UsageError, match=r"Every prompt of the recipe is in a training split.*--version"):
        evaluated(project.attach(server))
    assert not server.asked_for
    sent = evaluated(project, version=project.manifest.version).prompts["set"].sent
    assert sent == project.manifest.splits["validation"]
    with pytest.raises(UsageError, match="has no version 'v3'"):
        evaluated(project, version="v3")


def test_a_rival_is_not_measured_on_the_rows_of_the_version_that_it_was_trained_on(tmp_path, model, server):
    project = Project(tmp_path, model("qwen3")).attach(server).prompts(questions(60))
    old, new = (str(scripted_drafter(tmp_path / f"v{n}", model("qwen3"), n / 4)) for n in (1, 2))
    versions = [project.set(output={"validation_share": share}).run().version for share in (0, 0.2, 0.6)]
    sizes = [
        open_version(f"{project.recipe.uri}/versions/{name}").manifest.splits.get("validation") for name in versions
    ]
    project.launch()
    assert evaluated(project, old, version=versions[1]).prompts["set"].sent == sizes[1]
    assert evaluated(project, new, version=versions[2], against=old).prompts["set"].sent == sizes[1] < sizes[2]


def test_copies_of_a_trained_prompt_are_never_unused_however_many_there_are(project, serve):
    project.prompts([*["Question 1"] * 15, "QUESTION 1", "Question 2"])
    project.set(sources=[{"path": "set.jsonl", "limit": 1}]).run()
    assert evaluated(project.attach(serve(**speculating("/v1", 0.5)))).prompts["set"].sent == 1


def test_only_servers_and_drafters_of_one_shape_are_compared(project, serve):
    block = speculating("/v2", 0.1)
    block["flags"] |= {"speculative_algorithm": "DFLASH"}
    project.attach(serve(**speculating("/v1", 0.9)), serve(**block), serve(flags={"tp_size": 2}))
    evaluation = evaluated(project.set(generate={"concurrency": 4}), against="/v2", seconds=0.3)
    assert evaluation.rival.gain.low > 0 and not evaluation.beats_rival
    assert evaluation.generate_with_it is None and "the same parallel sizes" in evaluation.verdict


def test_the_figures_are_those_of_each_part_source_and_position(project_for):
    chances = {r"Question \d+ weak": 0.2, "</think>": 0.8, "": 0.6}
    project, _ = project_for("qwen3", respond=long_reply, **speculating("/v1", chances))
    project.prompts(questions(40, start=100))
    strong = evaluated(project)
    assert is_near(strong.by_part["answer"].length, true_length(0.8))
    assert is_near(strong.by_part["thought"].length, true_length(0.6))
    assert list(strong.by_context)[:2] == ["0 to 255", "256 to 511"]
    for shares in (strong.by_part, strong.by_context, strong.by_source):
        assert sum(each.steps for each in shares.values()) == strong.overall.steps
        assert sum(each.accepted for each in shares.values()) == strong.overall.accepted
    assert 1 + sum(each.accepted.value for each in strong.by_position) == pytest.approx(strong.overall.length.value)

    project.prompts(questions(40, "weak"), "hard.jsonl").set(sources=[{"path": "set.jsonl"}, {"path": "hard.jsonl"}])
    both = evaluated(project)
    assert is_near(both.by_source["hard"].length, true_length(0.2)) and list(both.weak_sources) == ["hard"]

    weak = evaluated(project.set(sources=[{"path": "hard.jsonl"}]))
    assert [each.if_reached.value for each in weak.by_position] == pytest.approx([0.2] * 3, abs=0.06)
    assert [each.accepted.value for each in weak.by_position] == pytest.approx([0.2, 0.04, 0.008], abs=0.015)


@pytest.mark.parametrize(
    ("source", "rows"),
    [({"limit": 20}, 40), ({"limit": 20, "top_up": 5, "up_to": 20}, 40), ({"sampling": {"top_p": 0.5}}, 120)],
)
def test_the_printed_lines_double_the_weak_source_and_pay_for_nothing_again(project_for, source, rows):
    project, server = project_for("qwen3", respond=long_reply, **speculating("/v1", {"weak": 0.1, "": 0.8}))
    project.prompts(questions(60, start=100)).prompts(questions(60, "weak"), "hard.jsonl")
    sources = [{"path": "set.jsonl"}, {"path": "hard.jsonl", **source}]
    project.set(sources=sources, output={"validation_share": 0.3}).run()
    recipe = project.path.read_bytes()
    said = "\n".join(report(evaluated(project)))
    assert project.path.read_bytes() == recipe

    sources[1] |= yaml.safe_load(said.partition("give that source in the recipe:\n")[2])
    server.replies.clear()
    project.set(sources=sources).run()
    assert sum(row["source"] == "hard" for row in project.rows()) == rows and len(server.replies) == rows // 2


def test_each_source_has_its_own_sampling_and_thinking_mode(project_for):
    project, server = project_for("qwen3", **speculating("/v1", 0.5))
    own = {"sampling": {"temperature": 0.25, "max_new_tokens": 9}, "template_kwargs": {"enable_thinking": False}}
    project.prompts(questions(3, "direct"), "other.jsonl")
    evaluated(project.set(sources=[{"path": "set.jsonl"}, {"path": "other.jsonl", **own}]))
    direct = [request for request in server.requests if "direct" in request["text"]]
    others = [request for request in server.requests if "direct" not in request["text"]]
    assert {request["sampling"]["temperature"] for request in direct} == {0.25}
    assert {request["sampling"]["temperature"] for request in others} == {0.6}
    assert all("<think>\n\n</think>" in request["text"] for request in direct)
    assert max(request["sampling"]["max_new_tokens"] for request in direct) == 9


def test_a_published_conversation_is_taken_up_at_any_of_its_turns(project, serve):
    def conversation(number):
        turns = [("user", f"Question {number}"), ("assistant", "Theirs."), ("user", "And then?")]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    project.prompts(map(conversation, range(40))).set(output={"validation_share": 0.5}).run()
    server = serve(**speculating("/v1", 0.5))
    evaluated(project.attach(server))
    starts = {tuple(row["input_ids"][: row["loss_mask"].index(1)]) for row in project.rows("data/validation")}
    firsts = [request for request in server.requests if request["text"].endswith("assistant\n")]
    assert {tuple(request["prompt"]) for request in firsts} <= starts
    assert {"And then?" in request["text"] for request in firsts} == {False, True}


def test_loops_and_prompts_without_room_are_left_out(project_for):
    project, _ = project_for("qwen3", context=3000, reserved=4, **speculating("/v1", {"loop": 1, "": 0.3}))
    project.prompts([*questions(30), *questions(2, "[loop]"), "Question " + "xy " * 3000])
    evaluation = evaluated(project)
    assert evaluation.prompts["set"].left_out == 3 and evaluation.overall.replies == 30
    assert is_near(evaluation.overall.length, true_length(0.3)) and "3 of set" in evaluation.notes[0]


def test_a_reply_with_penalties_is_one_request_and_so_counts_for_neither_part(project_for):
    project, server = project_for("qwen3", respond=long_reply, **speculating("/v1", 0.5))
    evaluation = evaluated(project.set(sampling={"presence_penalty": 1.5}))
    assert len(server.requests) == 5 and evaluation.overall.replies == 5 and not evaluation.by_part
    assert "penalties" in evaluation.notes[0]


def test_passing_faults_cost_no_prompt(project_for):
    project, server = project_for("qwen3", **speculating("/v1", 0.5))
    server.b.fault_rate = 0.2
    assert evaluated(project.prompts(questions(30))).overall.replies == 30


@pytest.mark.parametrize(
    ("behaviour", "why"),
    [({}, "doesn't speculate"), (speculating("/v2", 0.5), "has /v2"), ({"flavor": "vllm"}, "doesn't tell its drafter")],
)
def test_an_attached_server_must_have_that_very_drafter(project_for, behaviour, why):
    project, server = project_for("qwen3", **behaviour)
    assert f"No server has the drafter /v1: {server.url} {why}" in cli(
        "evaluate", project.path, "--drafter", "/v1", status=2
    )
    assert not server.requests and not all_evaluations(project.storage)


def test_each_attached_server_is_timed_by_itself(project, serve):
    plain = serve(seconds_per_token=0.01, slots=4, respond=long_reply)
    drafting = serve(seconds_per_token=0.1, slots=4, respond=long_reply, **speculating("/v1", 0.5))
    project.attach(plain, drafting).set(sampling={"max_new_tokens": 20})
    evaluation = evaluated(project, seconds=1)
    assert plain.most_running == drafting.most_running == 6  # the slots, and a run's queue behind them
    assert evaluation.speed_with.full_load.value > 0 and evaluation.speed_without.low_load.value > 0
    salts = [request["salt"] for request in plain.requests if request["salt"]]
    assert len(set(salts)) == len(salts) >= 6
    assert max(request["sampling"].get("stream_interval", 0) for request in plain.requests) <= 64
    assert re.search(r"times as many +\d", "\n".join(report(evaluation)))


@pytest.mark.parametrize(
    ("full_load", "words"),
    [
        ((1500, 50), "Generate with it: a full server makes 1.50 ± 0.05 times"),
        ((800, 50), "Don't generate with it: a full server makes 0.80 ± 0.05 times the tokens."),
        ((1200, 300), "no clear gain"),
        ((1030, 10), "no clear gain"),
    ],
)
def test_the_full_load_decides_whether_to_generate_with_it(full_load, words):
    without = Speed(Estimate(50, 1), Estimate(1000, 0), requests=8)
    is_faster, verdict = whether_to_generate(Speed(Estimate(150, 1), Estimate(*full_load), requests=8), without)
    assert words in verdict and is_faster is verdict.startswith("Generate")


def test_no_speed_is_given_for_a_server_that_others_use(published, monkeypatch):
    project, server = published
    monkeypatch.setattr(speed, "_IDLE_SECONDS", 0.5)
    server.running["another's"] = threading.Event()
    evaluation = evaluated(project, seconds=1)
    assert evaluation.speed_with is None and "others were using the server" in evaluation.verdict


def test_it_launches_with_each_drafter_and_without_and_leaves_no_server(tmp_path, model):
    project = Project(tmp_path, model("qwen3")).launch({"seconds_per_token": 0.02}, args={"speculative_num_steps": 3})
    project.prompts(questions(30)).set(generate={"concurrency": 8})
    for name, chance in (("old", 0.2), ("new", 0.8)):
        scripted_drafter(tmp_path / name / "best", model("qwen3"), chance, seconds_per_token=0.002)
    said = cli(
        "evaluate", "set.yaml", "--drafter=new/best", "--against=old/best", "--seconds=1", "--json", cwd=tmp_path
    )
    result = json.loads(said[said.index("{\n") :])
    assert result["rival"]["gain"]["value"] == pytest.approx(true_length(0.8) - true_length(0.2), abs=0.3)
    assert result["speed_with"] and result["speed_without"] and result["version"] is None
    assert ["--speculative-num-steps" in start["argv"] for start in project.starts()] == [True, True, False]
    assert "No server is running" in cli("server", "status")

    shown = page(project.storage)
    assert re.search(r"● new .* [23]\.\d\d ± .*enerate with it.* ● old .* 1\.\d\d ± ", text_in(shown))
    new, old = map(float, re.findall(r'<b style="left: ([\d.]+)%', shown))
    assert 0 < old < 25 < 60 < new <= 100


def test_a_stop_ends_the_server_that_it_has_launched(tmp_path, model):
    project = Project(tmp_path, model("qwen3")).launch({"gate_file": str(tmp_path / "set.yaml")})
    project.prompts(questions(3, "[gated]"))
    order, stop = Order(drafter=str(scripted_drafter(tmp_path / "v1", model("qwen3")))), threading.Event()
    threading.Thread(target=lambda: wait_for(lambda: "ready" in cli("server", "status")) and stop.set()).start()
    with pytest.raises(Stopped):
        evaluate(project.recipe, order, Connections(), stop)
    assert "No server is running" in cli("server", "status") and not all_evaluations(project.storage)
