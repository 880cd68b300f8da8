"""Trials, and the run's page."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import numpy as np
import pytest

from tests.support.pages import printed, text_in
from tests.support.project import cli, questions, wait_for
from tracemill.dataset.runs.progress import ChunkProgress, chunk_progress
from tracemill.dataset.runs.results import Projection, Validation
from tracemill.errors import Stopped
from tracemill.recipe.connections import Connections
from tracemill.steps.generate import generate
from tracemill.steps.pipeline import run_recipe
from tracemill.steps.plan import plan
from tracemill.steps.prepare import prepare
from tracemill.steps.publish import publish
from tracemill.steps.publish.projection import likely_range
from tracemill.steps.run import current_run
from tracemill.steps.stage import stage
from tracemill.steps.validate import validate
from tracemill.storage import documents
from tracemill.storage.hold import Holder
from tracemill.web import render_report
from tracemill.web.run_status import read_run_status


def text_of(run):
    return text_in(render_report(run.folder, run.settings))


def wait_for_page(run, *expected):
    def page_if_complete():
        page = text_of(run)
        return page if all(text in page for text in expected) else None

    return wait_for(page_if_complete)


def test_a_trial_samples_every_source_projects_the_full_run_and_counts_towards_it(project, server):
    server.b.delay = 0.05
    server.b.slots = 8
    project.prompts(questions(300)).prompts(questions(100, "[long]"), "long.jsonl")
    project.set(sources=[{"path": "set.jsonl", "limit": 200}, {"path": "long.jsonl"}], sampling={"max_new_tokens": 200})
    began = time.monotonic()
    said = cli("run", project.path, "--trial", 20)
    trial_seconds = time.monotonic() - began
    assert "The full run may fail a gate" in said and "300 prompts, about" in said
    assert (
        len(server.ledger) == 40 and not project.storage.list("versions") and not project.storage.exists("latest.json")
    )
    projection = current_run(project.storage, None).folder.read("projection.json", Projection)

    project.set(validate={"max_truncated": 1, "checks": {"truncated": "keep"}}).run()
    assert len(server.ledger) == 300 and projection.truncated == pytest.approx(1 / 3)
    for source in project.manifest.sources:
        assert projection.sources[source.name].tokens == pytest.approx(source.output.output_tokens, rel=0.05)
    # However busy the machine is, the full run takes what the server needs, and no more than the trial scaled up.
    least_seconds, most_seconds = (hours * 3600 for hours in projection.hours)
    assert most_seconds >= 300 * server.b.delay / server.b.slots
    assert least_seconds <= trial_seconds * 300 / 40
    stored = sum(entry.size for key, entry in project.storage.list("").items() if key.endswith(".parquet"))
    assert stored / 2 < projection.bytes < stored * 5  # tiny files are mostly overhead


def test_a_trial_of_fresh_samples_begins_no_epoch_but_counts_towards_it(project, server):
    project.run()
    run_recipe(project.set(refresh="all").recipe, trial=2)
    assert project.set(refresh="new").run().kind == "unchanged"
    project.set(refresh="all").run()
    assert len(server.ledger) == 10


def test_the_page_is_live_and_then_compares_with_the_version_before(project, server):
    before = project.run().version
    server.b.gate_file = str(project.folder / "gate")
    (project.folder / "gate").touch()
    project.prompts([*questions(20), "[unclosed]", "[gated]"])
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        try:
            wait_for(lambda: len(server.ledger) == 21)
            run = current_run(project.storage, None)
            live = wait_for_page(run, "All 21 of 22", "Samples")
        finally:
            (project.folder / "gate").unlink()
        running.result()
    for expected in (
        "Generating",
        "chunk 1 16 of 17",
        "Time left unknown",  # the one reply that is left may take any time
        "reasoning_unclosed 1 The model stopped",
        "Throughput",
        "Length in",
    ):
        assert expected in live
    assert f"Against version {before} Before Now Change Published rows 5 21 +16" in text_of(run)


def test_the_page_of_a_run_with_a_hundred_chunks_reads_one_small_file_for_each(project, monkeypatch):
    run = project.planned()
    generate(run, 0)
    planned, progress = run.folder.plan(), chunk_progress(run.folder, 0)
    chunks = [msgspec.structs.replace(planned.chunks[0], index=n, sources={"set": 1000}) for n in range(100)]
    run.folder.write("plan.json", msgspec.structs.replace(planned, chunks=chunks))
    for n in range(100):  # an hour each
        timeline = dict.fromkeys(range(720 * n, 720 * (n + 1)), 5000)
        run.folder.write(f"progress/{n:05d}.json", msgspec.structs.replace(progress, index=n, timeline=timeline))
    asked = []
    monkeypatch.setattr(run.storage, "get", lambda key, get=run.storage.get: asked.append(key) or get(key))
    assert "100 of 100 chunks done" in text_of(run)
    assert 100 < len(asked) < 120 and all(key.endswith(".json") for key in asked)


def test_a_trials_page_and_summary_claim_no_version(project):
    project.prompts(questions(30)).run()
    said = " ".join(cli("run", project.prompts(questions(40)).path, "--trial", 5).split())
    assert "filtered rejected outside the trial in the trial passed quarantined" in said and "40 0 0 0 35 5 5 0" in said
    page = text_of(current_run(project.storage, None))
    assert "Filtered 0 Duplicate 0 Outside the trial 35 In the trial 5 Quarantined 0 Passed 5" in page
    assert "Published" not in page and "Against" not in page and "hours" not in page


def test_a_partial_version_shows_what_is_missing_and_that_it_is_not_the_latest(project, server):
    project.prompts(questions(40)).run()
    server.b.delay, server.b.slots = 0.1, 2
    project.set(sampling={"seed": 5}, budget={"tokens": 100}, generate={"chunk_size": 20}).run()
    run = current_run(project.storage, None)
    counts, page = run.folder.require("validation.json", Validation).total, text_of(run)
    assert 0 < counts.published < 20 and f"All {counts.published} of 40" in page and f"Pending {counts.pending}" in page
    assert "0 of 2 chunks done; the run ended early: the token budget is spent" in page
    assert "It did not become the latest" in page and "Quarantine share 0.0% 0.0% none" in page


@pytest.mark.slow
def test_a_dead_server_shows_at_once_with_its_cause(project, server):
    server.b.gate_file = str(project.folder / "gate")
    (project.folder / "gate").touch()
    project.prompts([*questions(9), "[unclosed]", "[gated]"]).set(validate={"max_quarantined": 0.2})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        try:
            wait_for(lambda: len(server.ledger) == 10)
            run = current_run(project.storage, Connections())
            page = wait_for_page(run, f"{server.url} up 1 in flight", "Rows done 10 of 11")
            lengths = [len(entry["output"]) for entry in server.ledger]
            bad = next(len(e["output"]) for e in server.ledger if "unclosed" in run.chat.decode(e["prompt"]))
            assert f"Paid tokens kept {1 - bad / sum(lengths):.1%}" in page
            server.stop()
            try:
                page = wait_for_page(run, "No server is answering")
                assert re.search(f"{server.url} down .*(refused|connect)", page) and "Time left unknown" in page
                assert f"{server.url} is down: " in printed("status", project.path)
            finally:
                server.start()
        finally:
            (project.folder / "gate").unlink()
        running.result()


@pytest.mark.parametrize(("sigma", "rows"), [(0.5, 5), (1, 5), (1, 20), (1, 200)])
def test_a_projections_range_holds_the_true_figure_nine_times_in_ten_at_least(sigma, rows):
    random = np.random.default_rng(0)
    hits = 0
    widths = []
    for _ in range(400):
        every = random.lognormal(7, sigma, 2000).clip(max=16000)
        low, high = likely_range(round(every[:rows].mean() * 2000), [(every[:rows], 2000)])
        if low <= every.sum() <= high:
            hits += 1
        widths.append(high / low)
    assert hits >= 360 and np.median(widths) < np.exp(6 / np.sqrt(rows))


def test_a_projection_is_in_plain_words():
    projection = Projection(300, 236_855, 0, 1_234_567, (0.01, 0.02), {}, (151_234, 370_987))
    assert str(projection) == (
        "300 prompts, about 150,000 to 370,000 generated tokens, 36 s to 72 s, 1.2 MB of storage, 0.0% truncated."
    )


def test_a_launched_server_is_named_for_its_host(project):
    with closing(project.launch().planned().servers()) as servers:
        assert list(map(servers.name, servers.ids())) == [os.uname().nodename]


def phase_of(run, **known):
    return read_run_status(run.folder, run.settings, **known).phase


def test_the_phase_follows_a_run_through_its_steps(project):
    run = prepare(project.prompts(questions(8)).set(generate={"chunk_size": 4}).recipe)
    steps = [(stage, "set"), (plan,), (generate, 0), (generate, 1), (validate,), (publish,)]
    with run.hold.kept(run.stop):
        phases = [phase_of(run)]
        for step, *arguments in steps:
            step(run, *arguments)
            phases.append(phase_of(run))
    assert ", ".join(phases) == (
        "staging, planning, waiting for the server, generating, validating, publishing, finished"
    )


@pytest.mark.parametrize(
    ("in_airflow", "silence", "phase"),
    [(False, 0, "generating"), (False, 40, "stopped"), (True, 40, "generating"), (True, 1000, "stopped")],
)
def test_a_killed_run_has_stopped_and_one_between_airflows_tasks_has_not(project, in_airflow, silence, phase):
    run = project.prompts(questions(8)).set(generate={"chunk_size": 4}).planned()
    run.settings = msgspec.structs.replace(run.settings, announces=in_airflow)
    generate(run, 0)
    run.folder.write("progress/00001.json", ChunkProgress(1, left={"set": 4}, updated=time.time()))
    documents.write(run.storage, "work/holds/run.json", Holder(run.id, renewed=time.time() - silence))
    assert phase_of(run) == phase and phase.capitalize() in text_of(run)
    assert ("chunk 2 0 of 4 running" in text_of(run)) == (phase == "generating")
    assert phase_of(run, over=False) == "generating" and phase_of(run, over=True) == "stopped"


def test_a_run_has_failed_only_if_it_was_not_told_to_stop(project):
    run = project.planned()
    for error, phase in ((str(Stopped()), "stopped"), ("HTTP 401", "failed")):
        run.folder.write("progress/00000.json", ChunkProgress(0, "failed", left={"set": 5}, error=error))
        assert phase_of(run) == phase
