"""What a run's tab offers, and what it says of a run that has left work undone."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from tests.support.pages import printed, text_in
from tests.support.project import questions, wait_for
from tracemill.dataset.forgetting import forget
from tracemill.dataset.runs.closing import close_run
from tracemill.dataset.runs.progress import ChunkProgress, ServerState
from tracemill.dataset.runs.results import Projection
from tracemill.errors import FatalError
from tracemill.model.families import FAMILIES
from tracemill.quality.checks import CHECKS
from tracemill.recipe import names
from tracemill.recipe.connections import Connections
from tracemill.recipe.edits import Edits, edits_since
from tracemill.recipe.form import apply_form
from tracemill.steps.generate import generate
from tracemill.steps.pipeline import conclude
from tracemill.steps.plan import plan
from tracemill.steps.prepare import prepare
from tracemill.steps.run import perform
from tracemill.steps.stage import stage
from tracemill.trainers.exports import EXPORTS
from tracemill.web import AirflowFacts, render_notice, render_report
from tracemill.web.run_status import read_run_status

ALL = ("retry", "stop", "new")
RETRY, PUBLISH, NEW = "Retry what failed", "Publish what is finished", "Start a new run"


def begun(project, chunks, **form):
    """A run of two chunks, which has generated so many of them."""
    recipe, choices = apply_form(project.prompts(questions(8)).set(generate={"chunk_size": 4}).recipe, form)
    run = prepare(recipe, choices=choices)
    stage(run, "set")
    plan(run)
    for index in range(chunks):
        generate(run, index)
    run.hold.release()
    return run


def stopped(run):
    close_run(run.folder, "it was told to")
    conclude(run, processes=1)
    return text_in(render_report(run.folder, run.settings))


def buttons_in(page):
    return re.findall(r'<details class="action">\s*<summary>(.*?)</summary>', page)


def offered(run, allowed=ALL, over=True, **facts):
    airflow = AirflowFacts(allowed=allowed, over=over, **facts)
    return buttons_in(render_report(run.folder, run.settings, airflow, live=True))


def test_publishing_is_offered_only_with_a_sound_row(project, server):
    run = prepare(project.recipe)
    run.hold.release()
    assert offered(run) == [RETRY, NEW] and offered(run, ["stop"], over=False) == ["Stop"]
    run = begun(project, chunks=0)
    assert offered(run) == [RETRY, NEW] and offered(run, ["stop"], over=False) == ["Stop"]
    generate(run, 0)
    assert offered(run) == [RETRY, PUBLISH, NEW] and offered(run, ["stop"], over=False) == ["Stop and publish"]
    assert offered(run, allowed=()) == []
    assert PUBLISH in offered(begun(project, chunks=0))  # the earlier run's rows

    server.b.always = "unclosed"
    assert offered(begun(project, chunks=1, seed=1)) == [RETRY, NEW]


def test_a_run_that_would_fail_its_gates_again_gets_only_a_new_run(project, server):
    run = begun(project, chunks=1)
    with pytest.raises(FatalError, match="have no finished generation"):
        conclude(run)
    assert offered(run) == [RETRY, PUBLISH, NEW]
    server.b.always = "unclosed"
    generate(run, 1)
    with pytest.raises(FatalError, match="max_quarantined"):
        conclude(run)
    assert offered(run) == [NEW]

    run = begun(project, chunks=0, seed=1)
    with pytest.raises(FatalError, match="No prompt was finished"):
        stopped(run)
    assert offered(run) == [NEW]


def test_publishing_is_not_offered_when_the_finished_rows_are_over_a_gate(project, server):
    run = begun(project, chunks=1)
    server.b.always = "unclosed"
    generate(run, 1)
    assert offered(run) == [RETRY, NEW]
    with pytest.raises(FatalError, match="max_quarantined"):
        stopped(run)


def test_after_forget_no_run_is_retried_and_status_tells_of_the_withdrawal(project):
    def take_down(row):
        list(forget(project.recipe, Connections(), None, [row], apply=True))

    project.prompts([{"id": f"q{n}", "prompt": question} for n, question in enumerate(questions(3))]).run()
    take_down("q0")
    status = printed("status", project.path)
    assert "Outcome: published" in status and "withdrawn" in status and "Staged" not in status
    run = project.set(sampling={"seed": 1}).planned()
    run.hold.release()
    take_down("q1")
    assert offered(run) == [NEW]


def test_status_shows_a_trial_under_way_rather_than_a_run_that_has_died(project):
    dead = begun(project, chunks=0)
    trial = prepare(project.recipe, choices=apply_form(project.recipe, {"trial_rows": 2})[1])
    assert f"trial {trial.id}" in printed("status", project.path)
    trial.hold.release()
    assert f"run {dead.id}" in printed("status", project.path)


def test_a_version_that_holds_a_source_back_says_that_another_run_has_to_generate_it(project):
    project.prompts(["Later"], "later.jsonl").set(sources=[{"path": "set.jsonl"}, {"path": "later.jsonl"}])
    recipe, choices = apply_form(project.recipe, {"generate_only": ["set"]})
    run = prepare(recipe, choices=choices)
    for label in ("set", "later"):
        stage(run, label)
    plan(run)
    generate(run, 0)
    assert "1 prompt is still to generate. A run that generates all sources goes on" in stopped(run)


def test_an_edited_recipe_gets_a_new_run_in_place_of_a_retry(project):
    form = {"temperature": "0.5"}
    run = begun(project, chunks=1, **form)

    def edits(**changes):
        return edits_since(run.recipe, project.set(**changes).path, form)

    assert edits(schedule="@daily", retention={"keep": 1}, sampling={"temperature": 0.1}) == Edits()
    mended = edits(sources=[{"path": "other.jsonl"}], validate={"max_truncated": 1})
    assert mended == Edits(["sources", "validate.max_truncated"])
    assert offered(run, edits=mended) == [PUBLISH, NEW]
    assert RETRY in offered(run, over=False, edits=mended)  # a new run would have to wait for this one

    broken = edits(output={"exports": ["specforg"]})
    assert "Did you mean specforge?" in broken.refusal and offered(run, edits=broken) == [RETRY, PUBLISH]


def test_what_tuning_has_changed_is_no_edit(project):
    tuned = project.launch(args={"max_running_requests": 32}).recipe
    project.launch(args={"max_running_requests": 8})
    assert edits_since(tuned, project.path, {"tune_hours": 1}) == Edits()
    assert edits_since(tuned, project.path, {}) == Edits(["server.launch"])


@pytest.mark.parametrize(("form", "titles"), [({"top_p": "0.5"}, [RETRY, NEW]), ({"top_p": "0,5"}, [])])
def test_a_refused_run_can_be_tried_again_once_it_would_be_accepted(project, form, titles):
    airflow = AirflowFacts(allowed=ALL, over=True, edits=edits_since(None, project.path, form))
    assert buttons_in(render_notice(airflow=airflow, live=True)) == titles


def test_a_stopped_trial_says_so_and_projects_nothing(project):
    run = begun(project, chunks=1, trial_rows=8)
    assert offered(run, ["stop"], over=False) == ["Stop the trial"] and offered(run) == [RETRY, NEW]
    page = stopped(run)
    assert "Trial stopped early : it was told to. The trial has 4 prompts left" in page and "projected" not in page
    assert "The trial was stopped early. The trial has 4 prompts left" in printed("status", project.path)
    assert run.folder.read("projection.json", Projection) is None and offered(run, ["new"]) == [NEW]
    run.folder.write("projection.json", Projection(8, 100, 0, 1, None, {}))  # as the last release did
    assert read_run_status(run.folder, run.settings).projection is None

    project.run()
    list(forget(project.recipe, Connections(), None, ["1"], apply=True))
    page = text_in(render_report(run.folder, run.settings, live=True))
    assert "Trial stopped early" in page and "Browse the rows" not in page


def test_a_finished_trial_projects_the_full_run_and_needs_no_other(project):
    run = begun(project, chunks=2, trial_rows=8)
    conclude(run, processes=1)
    assert read_run_status(run.folder, run.settings).projection.prompts == 8 and offered(run, ["new"]) == []


@pytest.mark.parametrize(
    ("form", "sentence", "left_for_the_recipe"),
    [
        ({"budget_tokens": 10**6}, "The next run with these settings goes on from here.", 4),
        ({"max_new_tokens": 999}, "The next run with these settings goes on from here.", 4),
        ({"seed": 3, "top_p": 0.5}, "Only a run with top_p 0.5, seed 3 goes on from here", 8),
    ],
)
def test_a_partial_version_says_which_run_goes_on_with_it(project, form, sentence, left_for_the_recipe):
    assert f"4 prompts are still to generate. {sentence}" in stopped(begun(project, chunks=1, **form))
    for values, left in ((form, 4), ({}, left_for_the_recipe)):
        assert sum(chunk.size for chunk in begun(project, chunks=0, **values).folder.plan().chunks) == left


def test_a_trial_on_a_published_set_counts_only_its_own_tokens_as_paid(project):
    project.prompts(questions(8)).run()
    for form, says_it in (({}, False), ({"seed": 1}, True)):
        run = begun(project, chunks=int(says_it), trial_rows=2, **form)
        page = stopped(run)
        assert "Trial finished" in page
        assert ("Paid tokens kept" in page) == ("Paid tokens kept 100.0%" in page) == says_it


def test_a_frozen_server_shows_as_silent_until_it_goes_on(project, server):
    server.b.gate_file = str(project.folder / "gate")
    (project.folder / "gate").touch()
    run = project.prompts(["[gated]"]).set(server={"hang_timeout": 3000}).planned()

    def page_with(text):
        return wait_for(lambda: text in (page := text_in(render_report(run.folder, run.settings))) and page)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr("tracemill.steps.generate.conversations.SHARE_SECONDS", 0.05)
        patch.setattr("tracemill.launch.agent.health.MOST_INTERVAL", 0.1)
        running = pool.submit(perform, generate, run, 0)
        try:
            page_with("up 1 in flight")
            server.b.hung = True
            page = page_with(" s. After 50 min (server.hang_timeout) it counts as down.")
            assert "Waiting for the server" in page and "Generating" not in page and f"{server.url} silent for" in page
            server.b.hung = False
            page_with("up 1 in flight")
        finally:
            server.b.hung = False
            (project.folder / "gate").unlink()
        running.result()


@pytest.mark.parametrize(("busy", "idle", "silence"), [(40, 0, 40), (0, 40, 0)])
def test_the_chunk_that_has_requests_at_a_server_tells_whether_it_is_silent(project, busy, idle, silence):
    run = begun(project, chunks=0)
    state = ServerState("gpu1", up=True)
    for index, view in enumerate([{"requests": 4, "silence": busy}, {"silence": idle}]):
        servers = [msgspec.structs.replace(state, **view)]
        run.folder.write(f"progress/{index:05d}.json", ChunkProgress(index, servers=servers, updated=time.time()))
    assert read_run_status(run.folder, run.settings, over=False).servers[0].silence == silence


def test_a_dag_file_knows_the_same_names_as_a_run():
    assert sorted(names.CHECK_NAMES) == sorted(CHECKS)
    assert sorted(names.EXPORT_NAMES) == sorted(EXPORTS)
    assert sorted(names.FAMILY_NAMES) == sorted(family.name for family in FAMILIES)
