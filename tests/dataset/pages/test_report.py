"""Trials, and the run's page."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from tests.support.project import cli, questions, wait_for
from tracemill.dataset.pages import render_report
from tracemill.dataset.runs.progress import chunk_progress
from tracemill.dataset.runs.results import Projection
from tracemill.errors import UsageError
from tracemill.recipe.form import apply_form
from tracemill.steps.generate import generate
from tracemill.steps.pipeline import run_recipe
from tracemill.steps.run import current_run


def text_of(run):
    return " ".join(
        re.sub(r"<[^>]*>", " ", render_report(run.folder, run.settings).split("<main>")[1].split("</main>")[0]).split()
    )


def test_a_trial_samples_every_source_projects_the_full_run_and_counts_towards_it(project, server):
    server.b.delay, server.b.slots = 0.05, 8
    project.prompts(questions(300)).prompts(questions(100, "[long]"), "long.jsonl")
    project.set(sources=[{"path": "set.jsonl", "limit": 200}, {"path": "long.jsonl"}], sampling={"max_new_tokens": 200})
    said = cli("run", project.path, "--trial", 20)
    assert "The full run may fail a gate" in said and "300 prompts, about" in said
    assert (
        len(server.ledger) == 40 and not project.storage.list("versions") and not project.storage.exists("latest.json")
    )
    projection = current_run(project.storage, None).folder.read("projection.json", Projection)

    began = time.monotonic()
    project.set(validate={"max_truncated": 1, "checks": {"truncated": "keep"}}).run()
    hours, actual = (time.monotonic() - began) / 3600, project.manifest
    assert len(server.ledger) == 300 and projection.truncated == pytest.approx(1 / 3)
    for source in actual.sources:
        assert projection.sources[source.name].tokens == pytest.approx(source.output.output_tokens, rel=0.05)
    assert projection.hours[0] / 3 < hours < projection.hours[1] * 3
    stored = sum(entry.size for key, entry in project.storage.list("").items() if key.endswith(".parquet"))
    assert stored / 2 < projection.bytes < stored * 5  # tiny files are mostly overhead


def test_a_trial_of_fresh_samples_begins_no_epoch_but_counts_towards_it(project, server):
    project.run()
    run_recipe(project.set(refresh="all").recipe, trial=2)
    assert project.set(refresh="new").run().kind == "unchanged"
    project.set(refresh="all").run()
    assert len(server.ledger) == 10


def test_the_form_changes_only_what_it_names(project):
    recipe = project.set(sources=[{"path": "a"}, {"path": "b"}], budget={"time": "1h", "tokens": 5}).recipe
    assert apply_form(recipe, {}) == (recipe, None)
    changed, trial = apply_form(recipe, {"sources": ["b"], "top_p": 0.5, "budget_hours": None, "trial_rows": 3})
    assert ([s.label for s in changed.sources], changed.sampling.top_p, trial) == (["b"], 0.5, 3)
    assert (changed.budget.time, changed.budget.tokens) == (None, 5)
    for values, message in [
        ({"sources": ["c"]}, "unknown source 'c'"),
        ({"top_p": 2}, r"sampling\.top_p: must be less"),
        ({"temprature": 1}, "Did you mean temperature"),
        ({"model": {"trust_remote_code": True}}, "model: unknown key"),
    ]:
        with pytest.raises(UsageError, match=message):
            apply_form(recipe, values)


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
            live = wait_for(lambda: "All 21 of 22" in (page := text_of(run)) and "Samples" in page and page, 10)
        finally:
            (project.folder / "gate").unlink()
        running.result()
    for expected in ("Generating", "chunk 1 16 of 17", " s left", "reasoning_unclosed 1", "Throughput", "Length in"):
        assert expected in live
    assert f"Against version {before} Before Now Change Published rows 5 21 +16" in text_of(run)


def test_the_page_of_a_run_with_a_hundred_chunks_opens_quickly_from_s3(project, s3):
    run = project.set(output={"uri": s3.uri}).planned()
    generate(run, 0)
    plan, progress = run.folder.plan(), chunk_progress(run.folder, 0)
    chunks = [msgspec.structs.replace(plan.chunks[0], index=n, sources={"set": 1000}) for n in range(100)]
    run.folder.write("plan.json", msgspec.structs.replace(plan, chunks=chunks))
    for n in range(100):  # an hour each
        timeline = dict.fromkeys(range(720 * n, 720 * (n + 1)), 5000)
        run.folder.write(f"progress/{n:05d}.json", msgspec.structs.replace(progress, index=n, timeline=timeline))
    seconds = []
    for _ in range(3):
        began = time.monotonic()
        assert "100 of 100 chunks done" in text_of(run)
        seconds.append(time.monotonic() - began)
    assert min(seconds) < 2


def test_an_emptied_temperature_means_the_models_own(project):
    recipe = project.set(sampling={"temperature": 0.3, "top_p": 0.5}).recipe
    sampling = apply_form(recipe, {"temperature": None})[0].sampling
    assert (sampling.temperature, sampling.top_p) == (None, 0.5)
