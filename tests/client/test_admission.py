"""One data set, one model."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.project import cli, questions, wait_for
from tracemill.errors import FatalError
from tracemill.recipe.form import Choices
from tracemill.steps.generate import generate
from tracemill.steps.plan import plan
from tracemill.steps.prepare import prepare
from tracemill.steps.serve import start_server
from tracemill.steps.stage import stage

USUAL = {"dtype": "bfloat16", "quantization": None, "kv_cache_dtype": "auto"}
REFUSED = "is not the model that this data set's replies come from"


def refused(project, why=""):
    """Returns the session that the message offers to accept."""
    with pytest.raises(FatalError, match=rf"{REFUSED}.*{why}.*another `name`") as error:
        project.run()
    return re.search(r"tracemill accept (\w+)", str(error.value))[1]


@pytest.mark.parametrize(
    ("first", "other", "why"),
    [
        ({}, {"weight_version": "v2"}, "weight_version v2 where they had default"),
        ({}, {"flags": USUAL | {"quantization": "awq"}}, "quantization awq where they had none"),
        ({}, {"flags": USUAL | {"dtype": "half", "kv_cache_dtype": "fp8_e5m2"}}, "dtype float16.*fp8_e5m2"),
        ({}, {"flags": USUAL | {"enable_watermark": True}}, "enable_watermark True where they had none"),
        ({}, {"weights": 1}, "off their logprobs"),
        ({"flavor": "router"}, {"flavor": "router", "weights": 1}, "off their logprobs"),
        ({"flavor": "vllm"}, {"flavor": "vllm", "weights": 1}, "off their logprobs"),
    ],
)
def test_the_next_nights_server_gets_no_prompt_if_it_is_another_model(project, serve, first, other, why):
    project.attach(serve(flags=USUAL, **first)).run()
    project.attach(stranger := serve(**{"flags": USUAL} | other)).prompts(questions(8))
    refused(project, why)
    assert not stranger.requests and len(project.rows()) == 5
    project.set(name="other").run()
    assert len(project.rows()) == 8


@pytest.mark.parametrize(
    "other",
    [
        {"slots": 3, "noise": 0.02, "flags": USUAL | {"tp_size": 4, "device": "cuda", "kv_cache_dtype": "bf16"}},
        {"flags": USUAL | {"enable_watermark": False}},
        {"flavor": "router"},
        {"flavor": "vllm"},
    ],
)
def test_the_same_model_on_another_machine_goes_on(project, serve, other):
    project.attach(serve(flags=USUAL)).run()
    project.attach(serve(**other)).prompts(questions(8)).run()
    assert len(project.rows()) == 8 and not project.manifest.cautions
    assert "passed" in {c.status for s in project.manifest.servers for c in s.preflight if c.name == "same model"}


@pytest.mark.parametrize("other", [{"weight_version": "v2"}, {"weights": 1}])
def test_two_urls_that_differ_are_not_mixed_and_the_wrong_one_binds_nothing(project, serve, other):
    servers = [serve(), serve(**other)]
    refused(project.attach(*servers))
    assert not any(server.requests for server in servers)
    for server in servers:
        run = project.attach(server).planned()
        start_server(run)  # it passes, and makes no reply
    project.attach(servers[0]).run()


@pytest.mark.parametrize(
    ("flavor", "change"),
    [("sglang", "weight_version"), ("sglang", "weights"), ("router", "weights"), ("vllm", "weights")],
)
def test_a_server_that_comes_back_as_another_model_continues_no_reply(project_for, flavor, change):
    project, server = project_for("qwen3", flavor=flavor, seconds_per_token=0.01)
    project.prompts(questions(8, "[long]"))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        wait_for(lambda: server.generated > 800)
        server.stop()
        setattr(server.b, change, "v2" if change == "weight_version" else 1)
        sent = len(server.requests)
        time.sleep(0.3)
        server.start()
        with pytest.raises(FatalError, match=REFUSED):
            running.result()
    assert len(server.requests) == sent and not project.storage.list("versions")


def test_an_explicit_yes_is_recorded_and_no_reply_is_made_by_both(project, serve, server):
    cut = {"max_truncated": 1, "drift": False}
    project.prompts(["One", "[long]"]).set(sampling={"max_new_tokens": 100}, validate=cut).run()
    project.attach(other := serve(weights=1)).set(sampling={"max_new_tokens": 2000})
    assert "may now add replies" in cli("accept", refused(project))
    project.run()
    (request,) = other.requests
    assert request["prompt"] in [each["prompt"] for each in server.requests]  # and none of the first one's reply
    assert len(project.rows()) == 2 and "off their logprobs" in project.manifest.mixed[0]
    assert b"differs from the earlier" in project.storage.get(f"versions/{project.manifest.version}/README.md")
    refused(project.attach(serve(weights=2)).prompts(questions(3)))


def test_discarding_the_earlier_sessions_frees_the_data_set(project, serve):
    project.run()
    refused(project.attach(serve(weights=1)).prompts(questions(6)))
    cli("discard", project.manifest.servers[0].id)
    project.run()
    assert len(project.rows()) == 6 and not project.manifest.mixed


@pytest.mark.parametrize("second", [{"weights": 1}, {"weight_version": "v2"}])
def test_a_set_that_was_mixed_before_it_knew_its_makers_goes_on_with_either_and_no_third(
    project, serve, server, second
):
    project.run()
    cli("accept", refused(project.attach(serve(**second)).prompts(questions(8))))
    project.run()
    project.storage.delete(project.storage.list("work/makers"))
    refused(project.attach(serve(weights=2)).prompts(questions(10)), "(logprobs|weight_version)")
    project.attach(server).run()
    assert len(project.rows()) == 10 and bool(project.manifest.mixed) == ("weight_version" in second)


def test_a_watermark_is_no_part_of_a_replys_key(project):
    plain = prepare(project.launch().recipe, dry=True).settings.model
    marked = prepare(project.launch(args={"enable_watermark": True}).recipe, dry=True).settings.model
    assert marked.identity == plain.identity


def test_the_cpu_keeps_the_number_type_that_the_data_set_began_with(project, serve):
    assert project.launch(device="cpu").head().flags["dtype"] == "float32"
    project.attach(serve(flags=USUAL)).run()
    assert project.launch(device="cpu").head().flags["dtype"] == "bfloat16"


def test_a_session_that_passed_before_a_trial_was_planned_still_binds_the_data_set(project, serve):
    start_server(run := project.planned())
    stage(trial := prepare(project.recipe, choices=Choices(trial=2)), "set")
    plan(trial)
    trial.hold.release()
    generate(run, 0)
    refused(project.attach(serve(weights=1)).prompts(questions(8)))
