"""A duplicate is the same task."""

import json
import random

import pytest

from tests.support.project import ROOT, cli, last_user_turn
from tracemill.dataset.prompts import prompts_of
from tracemill.dataset.records import Script
from tracemill.dataset.versions.reader import open_version
from tracemill.model.messages import Message
from tracemill.sources.sameness import task_hash
from tracemill.web.rows.filters import Filter
from tracemill.web.rows.published import VersionRows

TRAIN = "How long does a café's van need for 60 miles"
NORMALIZED = [f"  {TRAIN} \n", TRAIN.replace("How", "how"), TRAIN.replace(" ", "  "), TRAIN.replace("é", "e\u0301")]
NEAR = [f"{TRAIN}?", f"Hi, {TRAIN}? Thanks!", f"Please {TRAIN.lower()}.", TRAIN.replace("'", "’")]
OTHER = [
    *("Compute n!", "Compute n", "Compute n...", "MW in watts?", "mW in watts?", "Is it casual?", "Is it causal?"),
    *('Split "a  b"', 'Split "a b"', "Say it in French: Go. Thanks.", "Say it in French: Go."),
    *("Count the characters in a  b", "Count the characters in a b", "  x = 1\ny = 2", "x = 1\ny = 2"),
    *("Thanks", "Hello", "Please", "求一个数的平方", "求一个数的立方"),
]


def selected(project):
    run = project.planned()
    return [prompt.script.opening[-1].content for prompt in prompts_of(run.storage, run.folder.plan().selection)]


@pytest.mark.parametrize(("dedupe", "staying"), [("exact", NORMALIZED + NEAR), ("normalized", NEAR), ("near", [])])
def test_only_what_cannot_change_the_task_is_overlooked(project, dedupe, staying):
    files = (ROOT / "tests/data/cases").glob("dedupe-*.jsonl")
    cases = [json.loads(line)["prompt"] for file in files for line in file.read_text().splitlines()]
    project.prompts([TRAIN, *OTHER, *cases]).prompts([TRAIN, *NORMALIZED, *NEAR], "b.jsonl")
    project.set(dedupe=dedupe, sources=[{"path": "set.jsonl"}, {"path": "b.jsonl"}])
    assert len(cases) == 18 and selected(project) == [TRAIN, *OTHER, *cases, *staying]


def test_any_other_character_inside_a_prompt_makes_another_task():
    rng = random.Random(0)
    for _ in range(3000):
        text = "Solve " + "".join(rng.choices("abXY12²+-!.?:'() \n", k=rng.randrange(1, 20))) + " for me"
        at, added = rng.randrange(6, len(text) - 7), rng.choice("abXY12²+-!.?:()")
        changed = rng.choice([text[:at] + added + text[at:], text[:at] + text[at].swapcase() + text[at + 1 :]])
        first, second = (task_hash(Script((Message("user", each),)), "near") for each in (text, changed))
        assert (first == second) == (text == changed)


def test_the_twin_that_is_paid_for_stays(project, server):
    project.prompts([NEAR[1]]).run()
    server.stop()
    project.prompts([TRAIN, NEAR[1]]).set(dedupe="near").run()
    assert list(map(last_user_turn, project.rows())) == [NEAR[1]] and project.manifest.counts.duplicate == 1


def test_each_duplicate_is_listed_with_the_row_that_it_repeats_until_that_is_forgotten(project):
    def listed():
        rows = project.rows("duplicates/")
        return [(r["source"], r["file"], r["position"], r["repeats_source"], r["repeats_source_id"]) for r in rows]

    project.prompts(["A", "B", " A"]).prompts([{"id": "c", "prompt": "C"}, "B", "C"], "b.jsonl")
    project.set(sources=[{"path": "set.jsonl"}, {"path": "b.jsonl"}]).run()
    expected = [("set", "set.jsonl", 3, "set", "1"), ("b", "b.jsonl", 2, "set", "2"), ("b", "b.jsonl", 3, "b", "c")]
    assert listed() == expected
    parts = [
        part for part in VersionRows(open_version(project.recipe.uri)).files if part.may_match(Filter("duplicate"))
    ]
    assert next(parts[0].tables(["title"]))["title"].to_pylist() == ["it repeats row 1 of set"]
    cli("forget", project.path, "--source", "set", "--id", "2", "--apply")
    assert listed() == expected[::2] and project.manifest.counts.duplicate == 2
