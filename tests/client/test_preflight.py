import logging
import shutil
from contextlib import nullcontext

import pytest

from tests.support.project import cli
from tracemill.client import preflight
from tracemill.client.preflight import canaries
from tracemill.errors import FatalError, TracemillError
from tracemill.steps.serve import start_server


def statuses(project):
    return {check.name: check.status for check in project.manifest.servers[0].preflight}


def test_a_sound_server_passes_everything_and_the_manifest_says_so(project):
    project.run()
    found = statuses(project)
    assert found.pop("same model") == "not checked"  # there is no earlier server
    assert set(found.values()) == {"passed"} and len(found) == 10
    assert project.manifest.servers[0].server.version == "1.0.1"


def test_what_a_router_cannot_answer_is_not_checked(project_for):
    project, _ = project_for("qwen3", flavor="router")
    project.run()
    unanswered = {name for name, status in statuses(project).items() if status == "not checked"}
    assert unanswered == {"flags", "tokenizer", "rendering", "same model"}
    assert statuses(project)["tool parser"] == "warning"


@pytest.mark.parametrize(("field", "status"), [("reasoning", "passed"), (None, "warning")])
def test_a_missing_reasoning_parser_is_only_a_warning(project, server, field, status):
    server.b.reasoning_field = field
    project.run()
    assert statuses(project)["chat endpoint"] == status


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        ({"name": "Qwen/Qwen3-0.6B"}, r"'model': it serves Qwen/Qwen3-0\.6B.*server\.served_model"),
        ({"flags": {"allow_auto_truncate": True}}, "'flags': allow_auto_truncate is on"),
        ({"flags": {"speculative_accept_threshold_acc": 0.5}}, "'flags': speculative_accept"),
        ({"thinks": False}, "'canaries'.*8 reasoning_empty.*model.reasoning: false"),
        ({"api_key": "other"}, "HTTP 401"),
    ],
)
def test_a_wrong_server_fails_for_good_before_any_work(project_for, behaviour, message):
    project, server = project_for("qwen3", **behaviour)
    with pytest.raises(FatalError, match=message):
        project.run()
    assert not server.requests


def test_another_tokenizer(project, model, serve, tmp_path):
    theirs = shutil.copytree(model("qwen3"), tmp_path / "theirs")
    shutil.copy(model("qwen3.5") / "tokenizer.json", theirs)
    with pytest.raises(FatalError, match=r"'tokenizer': '<think>' is \[\d+\] here and \[\d+\] on the server"):
        project.attach(serve(theirs, name=model("qwen3").name)).run()


def test_another_template(project, model, serve, tmp_path):
    theirs = shutil.copytree(model("qwen3"), tmp_path / "theirs")
    shutil.copy(model("qwen3-thinking-2507") / "chat_template.jinja", theirs)
    with pytest.raises(FatalError, match=r"'rendering'.*<think>"):
        project.attach(serve(theirs, name=model("qwen3").name)).run()


def test_thinking_that_is_off_in_the_servers_rendering(project_for):
    project, _ = project_for("deepseek-v3.2")
    with pytest.raises(FatalError, match=r"'thinking': the prompt ends in .*</think>"):
        project.set(model={"family": "deepseek-r1"}).run()  # a family with no switch to turn on


def test_one_bad_sample_from_a_weak_model_is_no_failure(project, server):
    server.b.respond = lambda text: None if "Question" in text or "bees" in text else "<think>Hm"
    assert project.run().kind == "published"


def test_an_unreachable_server_fails_quickly_and_may_be_retried(project, server):
    server.stop()
    with pytest.raises(TracemillError, match=rf"{server.url}: cannot connect.*server\.urls") as caught:
        project.run()
    assert not isinstance(caught.value, FatalError)


@pytest.mark.parametrize(
    ("behaviour", "seeded"),
    [
        ({"flags": {"device": "cuda"}}, False),
        ({"flags": {"device": "cuda", "enable_deterministic_inference": True}}, True),
        ({"flags": {"device": "cpu"}}, True),
        ({"flavor": "vllm"}, False),
        ({"flavor": "router"}, False),
        ({"flavor": "router", "respond": lambda _: "<think>Always</think>the same"}, True),
    ],
)
def test_seeds_go_only_to_a_server_that_they_do_not_slow(project_for, behaviour, seeded):
    project, server = project_for("qwen3", **behaviour)
    project.run()
    assert {not {"seed", "sampling_seed"}.isdisjoint(request["sampling"]) for request in server.requests} == {seeded}


def test_a_kv_pool_below_the_context_limits_the_reply_and_fails_no_prompt(project_for, caplog):
    project, server = project_for("qwen3", flags={"max_req_input_len": 500})
    project.run()
    assert len(project.rows()) == len(server.requests) == 5 and "context of 506 tokens" in caplog.text


@pytest.mark.parametrize(("concurrency", "warnings"), [(128, 1), (48, 0), ("auto", 0)])
def test_a_fixed_concurrency_beyond_the_slots_is_said_once(project_for, caplog, concurrency, warnings):
    project, _ = project_for("qwen3", slots=48)
    project.set(generate={"concurrency": concurrency, "chunk_size": 2}).run()
    assert caplog.text.count("runs only 48 requests at once") == warnings


def test_check_says_when_the_context_would_cut_replies(project):
    assert "replies are cut" not in cli("check", project.path)
    assert "context of 32,768 tokens" in cli("check", project.set(sampling={"max_new_tokens": 32760}).path)
    assert "replies are cut" not in cli("check", project.set(sampling={"max_total_tokens": 4096}).path)


@pytest.mark.parametrize(("flavor", "runs"), [("vllm", True), ("sglang", False)])
def test_only_vllm_may_render_gpt_oss_otherwise(project_for, model, serve, tmp_path, flavor, runs):
    project, _ = project_for("gpt-oss")
    theirs = shutil.copytree(model("gpt-oss"), tmp_path / "theirs")
    (theirs / "server.template").write_text("<|start|>user<|message|>{{ messages[-1].content }}<|end|>")
    project.attach(serve(theirs, name=model("gpt-oss").name, flavor=flavor))
    with nullcontext() if runs else pytest.raises(FatalError, match="'rendering'"):
        project.run()
        assert statuses(project)["rendering"] == "warning" and len(project.rows()) == 5


@pytest.mark.parametrize("thinks", [True, False])
def test_on_a_slow_server_the_canaries_are_short_and_each_check_is_shown(project_for, monkeypatch, caplog, thinks):
    monkeypatch.setattr(canaries, "_SECONDS", 0.1)
    monkeypatch.setattr(preflight, "_REPORT_SECONDS", 0.1)
    caplog.set_level(logging.INFO, "tracemill")
    words = "<think>" * thinks + "One thing after another. " * 20
    project, server = project_for("qwen3", seconds_per_token=0.02, respond=lambda _: words)
    with nullcontext() if thinks else pytest.raises(FatalError, match="8 reasoning_empty"):
        start_server(project.planned())
        assert "begin as they should; the server is slow" in caplog.text
    assert max(server.asked_for) == 16
    assert caplog.text.index("thinking      passed") < caplog.text.index("canaries      running")


def test_a_server_that_stalls_in_preflight_is_told_from_a_slow_one_by_a_named_setting(project, server):
    server.b.hung = server.b.healthy_while_hung = True
    with pytest.raises(TracemillError, match=r"merely slow.*server\.hang_timeout"):
        project.set(server={"hang_timeout": 1}).run()


@pytest.mark.parametrize(("given", "status"), [(None, "agrees"), (0.04, "mismatch")])
def test_the_replay_tolerance_follows_the_servers_own_noise(project_for, given, status):
    project, _ = project_for("qwen3", noise=0.06)
    project.set(validate={"replay": {"tolerance": given, "on_mismatch": "warn"}}).run()
    replay = project.manifest.replay
    assert (replay.status, replay.tolerance) == (status, pytest.approx(given or 0.18))


def test_a_server_too_noisy_to_show_damage_proves_nothing(project_for):
    project, _ = project_for("qwen3", noise=0.9)
    project.run()
    assert project.manifest.replay.status == statuses(project)["replay"] == "not checked"


@pytest.mark.parametrize(("logprobs", "status"), [("original", "agrees"), ("drifting", "mismatch")])
def test_the_replay_proof_covers_the_continued_part_of_a_reply(project, server, logprobs, status):
    lenient = {"max_truncated": 1, "checks": {"truncated": "keep"}}
    project.prompts(["[long]"]).set(sampling={"max_new_tokens": 300}, validate=lenient | {"replay": {"rows": 0}}).run()
    server.b.logprobs = logprobs
    settings = {"rows": 1, "max_tokens": 100, "on_mismatch": "warn"}
    project.set(sampling={"max_new_tokens": 1000}, validate={"replay": settings}).run()
    replay = project.manifest.replay
    assert (replay.status, replay.rows, replay.tokens) == (status, 1, 100)
