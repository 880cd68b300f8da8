"""Tuning, with launched scripted servers whose speed follows their flags."""

import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest
import yaml

from tests.support.drafters import scripted_drafter
from tests.support.pages import printed, text_in
from tests.support.project import Project, cli, not_in_ci, questions, wait_for
from tests.support.scripted import load_tokenizer
from tracemill.client.pool.endpoint import Endpoint
from tracemill.dataset.runs.closing import close_run
from tracemill.dataset.runs.progress import all_progress, usage_of
from tracemill.dataset.runs.tuning import TUNING, Setting, Try, Tuning
from tracemill.dataset.runs.usage import Limit
from tracemill.errors import Stopped, TracemillError, UsageError
from tracemill.launch.agent.folder import ServerFolder
from tracemill.launch.preparation import Preparation
from tracemill.recipe.connections import Connections
from tracemill.recipe.form import apply_form
from tracemill.steps.pipeline import conclude, generate_all
from tracemill.steps.plan import plan
from tracemill.steps.prepare import prepare
from tracemill.steps.run import Run, current_run
from tracemill.steps.stage import stage
from tracemill.steps.tune import tune, tune_recipe
from tracemill.steps.tune.room import need_beyond
from tracemill.steps.tune.starts import Starts
from tracemill.steps.tune.stint import Stint
from tracemill.web.run_page import render_report
from tracemill.web.run_status import read_run_status

HOUR = 3600
NO_MORE = {"max_running_requests=32": {"die": "CUDA out of memory"}, "max_running_requests=16": {"dies_with": 9}}


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    """So that the time is ample however slow the machine is, and a try is short all the same.

    The gains here are of several times. A busy machine must not hide them, so noise is left to test_comparison.py.
    """
    monkeypatch.setattr("tracemill.steps.tune.comparison._DEVIATIONS", 0.3)
    monkeypatch.setattr("tracemill.steps.tune._SLICES_IN_ALL", HOUR / 0.25)


@pytest.fixture
def launched(tmp_path, model):
    def make(script=None, **args):
        project = Project(tmp_path, model("qwen3")).prompts(questions(40, "[long]"))
        script = {"batching": {"step": 0.02}, **(script or {})}
        return project.launch(script, device="gpu", args={"max_running_requests": 2, **args})

    return make


def hurry(project):
    """Later servers answer at once."""
    project.script.write_text(json.dumps({"ledger_file": str(project.folder / "ledger")}))
    return project


def from_the_form(project, **values):
    recipe, choices = apply_form(project.recipe, {"tune_hours": 1, **values})
    run = prepare(recipe, choices=choices)
    stage(run, "set")
    plan(run)
    return run


def slots_of(project):
    return [int(start["argv"][start["argv"].index("--max-running-requests") + 1]) for start in project.starts()]


def test_it_lifts_the_limit_passes_over_what_fails_and_wastes_no_reply(launched):
    project = launched({"with_flag": NO_MORE}, dtype="bfloat16")
    project.set(generate={"chunk_size": 20})
    tuning = tune_recipe(project.recipe, HOUR)

    assert slots_of(project) in ([2, 8, 32, 16], [2, 8, 32, 16, 16])  # the supervisor begins a restart after a crash
    own, better, too_large, crashed = tuning.tries
    assert own.limit is Limit.SLOTS and better.gain.is_real and tuning.ranked == [better, own]
    assert "out of memory" in too_large.failure and "crashed or hung in mid-work" in crashed.failure
    assert not any(folder.state().running for folder in ServerFolder.launched())
    assert not project.storage.list("versions")
    run = current_run(project.storage, None)
    for said in (printed("status", project.path), text_in(render_report(run.folder, run.settings))):
        assert "max_running_requests 8" in said and "okens per GPU-hour" in said and "is passed over" in said

    lines = yaml.safe_load(tuning.lines)
    assert lines == {"server": {"launch": {"args": {"max_running_requests": 8, "dtype": "bfloat16"}}}}
    hurry(project).set(**lines).run()
    # The server makes up a new reply whenever one is begun. Those of the first try went on through all the starts.
    begun = [reply for _, reply in project._lines("ledger.begun") if "[long]" in decoded(project, reply["prompt"])]
    project.assert_matches(begun, 40)
    rows = [row["input_ids"] for row in project.rows()]
    assert all(reply["prompt"] + reply["output"] in rows for reply in begun[:2])


def decoded(project, ids):
    return load_tokenizer(project.content["model"]["path"]).decode(ids)


def test_a_run_from_the_form_goes_on_with_the_best_setting_in_every_later_task(launched):
    project = launched(
        {"with_flag": {"max_running_requests=32": {"die": "no"}, "max_running_requests=16": {"die": "no"}}}
    )
    run = from_the_form(project)
    with ThreadPoolExecutor() as pool:  # the task is killed in its second try, and tried again
        first_attempt = pool.submit(tune, run)
        wait_for(lambda: first_attempt.done() or len(project.starts()) == 2, 300)
        run.stop.set()
        with pytest.raises(Stopped):
            first_attempt.result()
    run = Run.open(run.ref, Connections()).reveal(run.secrets)
    tuning = tune(run)
    assert [each.setting.args.get("max_running_requests") for each in tuning.tries] == [None, 8, 32, 16]
    starts = len(project.starts())
    assert tune(run) == tuning and len(project.starts()) == starts

    later = Run.open(run.ref, Connections()).reveal(run.secrets)
    hurry(project)
    generate_all(later, len(later.folder.plan().chunks))
    later.release_servers()
    outcome = conclude(later)
    assert slots_of(project)[-1] == 8 and len(project.rows()) == 40
    spending = project.manifest.spending
    assert spending.published > 0.99 * (spending.total - spending.preflight)
    assert "Tuning" not in text_in(project.storage.get(f"{outcome.folder}/report.html").decode())
    assert project.run().kind == "unchanged"


@pytest.mark.parametrize(
    ("behaviour", "why"),
    [
        ({"context": 2048}, "would cut a prompt with its reply at 2,048 tokens"),
        not_in_ci({"weights": 1}, "is not the model that this data set's replies come from"),
    ],
)
def test_a_setting_that_would_change_the_output_gets_no_prompt(launched, behaviour, why):
    never = behaviour | {"always": "crash"}
    project = launched({"with_flag": {"max_running_requests=8": never, "max_running_requests=4": never}})
    tuning = tune_recipe(project.recipe, HOUR)
    assert [why in each.failure for each in tuning.tries[1:]] == [True, True]
    assert tuning.lines == ""
    run = current_run(project.storage, None)
    idle_hours = sum(each.idle_seconds for each in tuning.tries[1:]) / HOUR
    spent = read_run_status(run.folder, run.settings).cost.hours_spent
    assert idle_hours > 0 and spent == pytest.approx(usage_of(all_progress(run.folder)).gpu_hours + idle_hours)


@pytest.fixture
def two_tries(monkeypatch):
    monkeypatch.setattr("tracemill.steps.tune.search._factor", lambda move, tries: 4 if len(tries) < 2 else None)


@pytest.fixture
def clock(monkeypatch):
    """Tuning's, which a test can put forward."""
    clock = SimpleNamespace(ahead=0, monotonic=lambda: time.monotonic() + clock.ahead)
    for module in ("tune", "tune.stint", "tune.starts"):
        monkeypatch.setattr(f"tracemill.steps.{module}.time", clock)
    return clock


@pytest.mark.lengthy
def test_neither_a_slow_download_nor_a_smaller_pool_that_holds_the_replies_costs_a_try(
    launched, monkeypatch, clock, two_tries
):
    fetch = Preparation.fetch

    def slowly(*arguments, **options):
        clock.ahead = 10 * HOUR
        return fetch(*arguments, **options)

    monkeypatch.setattr(Preparation, "fetch", slowly)
    project = launched({"with_flag": {"max_running_requests=8": {"context": 3000}}})
    tuning = tune_recipe(project.set(sampling={"max_new_tokens": 2900}).recipe, HOUR)
    assert [(each.failure, each.room) for each in tuning.tries] == [(None, 4096), (None, 3000)]
    assert tuning.seconds < HOUR and tuning.tries[0].start_seconds < HOUR


def test_slurms_queue_is_neither_tunings_time_nor_a_servers(clock):
    starts, loading = Starts(is_first_try=False), SimpleNamespace(phase="starting")
    for state, hours in ((None, 5), (loading, 1), (None, 7), (loading, 2)):
        starts.note("0-0", state)
        clock.ahead += hours * HOUR
    assert (round(starts.waited / HOUR), round(starts.ran / HOUR)) == (12, 3)


@pytest.mark.parametrize(
    ("row", "sampling", "fits"),
    [
        ("Hello", {}, True),
        ("Hello there. " * 200, {}, True),  # by its tokens, though not by its bytes
        ("Hello there. " * 1000, {}, False),
        ("Hello there. " * 1000, {"max_total_tokens": 19_000}, True),
        ({"messages": [{"role": role, "content": "Hm"} for role in ("user", "assistant", "user")]}, {}, False),
    ],
    ids=["short", "wordy", "long", "long but bounded", "two turns"],
)
def test_the_room_that_a_run_needs_follows_from_its_prompts_turns_and_caps(project, row, sampling, fits):
    run = project.prompts([row]).set(sampling={"max_new_tokens": 16384, **sampling}).planned()
    assert (need_beyond(run, 20_000) is None) is fits


def drop_the_link(endpoint):
    endpoint.fail("the connection was reset")


def end_the_job(endpoint):
    (state,) = [folder.state() for folder in ServerFolder.launched() if folder.state().running]
    os.kill(state.supervisor.pid, signal.SIGTERM)


@pytest.mark.parametrize(("outage", "starts"), [(drop_the_link, 1), not_in_ci(end_the_job, 2)])
def test_a_try_is_measured_anew_after_an_outage_that_was_no_crash(launched, monkeypatch, outage, starts):
    reading, readings = Endpoint.reading, count()

    def read(endpoint, *arguments, **options):
        if next(readings) == 5:
            outage(endpoint)
        return reading(endpoint, *arguments, **options)

    monkeypatch.setattr(Endpoint, "reading", read)
    monkeypatch.setattr("tracemill.steps.tune.search._factor", lambda *_: None)
    project = launched()
    (own,) = tune_recipe(project.recipe, HOUR).tries
    assert own.failure is None and all(each.rate for each in own.slices) and len(project.starts()) == starts


@pytest.mark.lengthy
def test_a_drafter_that_slows_the_server_is_turned_off(launched, model):
    project = launched({"with_flag": {f"max_running_requests={slots}": {"die": "no"} for slots in (4, 8)}})
    scripted_drafter(project.folder / "drafter", model("qwen3"), batching={"step": 0.06})
    tuning = tune_recipe(project.set(server={"launch": {"drafter": "./drafter"}}).recipe, HOUR)
    assert tuning.ranked[0].setting == Setting(without_drafter=True)
    assert yaml.safe_load(tuning.lines) == {"server": {"launch": {"drafter": None}}}
    assert "--speculative-algorithm" not in project.starts()[-1]["argv"]


@pytest.mark.lengthy
def test_replies_that_cannot_be_continued_are_finished_before_the_next_start(launched):
    project = launched({"with_flag": {f"max_running_requests={slots}": {"die": "no"} for slots in (4, 8)}})
    project.set(sampling={"presence_penalty": 1.5})
    tune_recipe(project.recipe, HOUR)
    assert len(project.journalled_prompts()) == 2


def test_finishing_the_run_ends_a_start_that_is_under_way(launched, tmp_path):
    (tmp_path / "loading").touch()
    project = launched({"loading_file": str(tmp_path / "loading")})
    run = from_the_form(project)
    threading.Thread(target=lambda: wait_for(project.starts, 300) and close_run(run.folder, "it was told to")).start()
    try:
        assert tune(run).ended == "it was told to"
    finally:
        run.release_servers()
    assert run.folder.read(TUNING, Tuning).ranked == []


def test_a_start_that_outlasts_the_time_is_given_up(launched, tmp_path, monkeypatch):
    (tmp_path / "loading").touch()
    project = launched({"with_flag": {"max_running_requests=8": {"loading_file": str(tmp_path / "loading")}}})
    monkeypatch.setattr("tracemill.steps.tune.stint.Stint._is_late", property(lambda _: len(project.starts()) > 1))
    monkeypatch.setattr("tracemill.steps.tune.search._IN_STEPS", ())
    own, late = tune_recipe(project.recipe, HOUR).tries
    assert not own.failure and "before its servers were ready" in late.failure
    assert not any(folder.state().running for folder in ServerFolder.launched())


def test_too_few_prompts_are_generated_and_compare_nothing(launched):
    project = launched().prompts(questions(1))
    said = cli("tune", project.path, "--time", "30s", "--json", status=1)
    assert '"best": null' in said and "No setting was measured: too few prompts are left" in said
    assert "every prompt has its reply" in cli("tune", project.path, status=1)
    assert len(project.starts()) == 1


def test_a_try_waits_through_the_first_rounds_of_a_target_for_one_that_fills_the_server(launched):
    project = launched(max_running_requests=12)
    project.prompts(questions(400, "[long]")).set(sources=[{"path": "set.jsonl", "tokens": 30_000}])
    run = from_the_form(project.set(sampling={"max_new_tokens": 8000}))
    assert run.folder.plan().sources["set"].selected == 8
    try:
        measured = Stint(run, Try(1, Setting()), None, slice_seconds=0.25, deadline=0).result()
    finally:
        run.release_servers()
    assert not measured.failure and measured.limit is Limit.SLOTS


def test_the_recipes_own_setting_has_to_start(launched):
    with pytest.raises(TracemillError, match="no such model"):
        tune_recipe(launched({"die": "no such model"}).recipe, HOUR)


def test_what_cannot_be_tuned_is_refused(project):
    assert "needs server.launch" in cli("tune", project.path, status=2)
    assert "--time soon is not a duration" in cli("tune", project.path, "--time", "soon", status=2)
    with pytest.raises(UsageError, match="A trial has too few prompts"):
        apply_form(project.recipe, {"tune_hours": 1, "trial_rows": 5})
