"""Seeded histories of edits, settings, runs and takedowns. After each step, every stored byte is decoded."""

import random
import re

import pytest

from tests.support.project import not_in_ci
from tests.support.stored import stored_text
from tracemill.dataset import prune
from tracemill.dataset.forgetting import forget
from tracemill.dataset.versions.reader import all_versions
from tracemill.dataset.versions.verify import verify
from tracemill.recipe.connections import Connections
from tracemill.steps.generate import generate
from tracemill.steps.pipeline import run_recipe

CHATS = [{}, {"turns": "last"}, {"system": "drop"}, {"system": {"replace": "Be brief."}}]
TASKS = [{}, {"template": "Solve: {{ prompt }}"}, {"template": "{{ level }}, {{ prompt }}!"}, CHATS[-1]]


def chat(number):
    """They all open alike."""
    turns = [("system", "Help."), ("user", "Hi"), ("assistant", "Hello"), ("user", f"Mark{number}x")]
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def task(number):
    return {"prompt": f"Mark{number}x", "level": f"L{number % 3}"}


def marks_in(text):
    return set(map(int, re.findall(r"mark(\d+)x", text.lower())))


def published(storage):
    """The marks in each version, by the start of its run."""
    found = {}
    for version in all_versions(storage):
        assert verify(version) == []
        rows = [row for file in version.files("data/") for row in version.table(file).to_pylist()]
        found[version.name.partition("-")[0]] = marks_in(str([row["messages"] for row in rows]))
    return found


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), *map(not_in_ci, range(2, 30))])
def test_a_forgotten_row_is_nowhere_and_no_other_is_lost_or_paid_for_again(project, server, monkeypatch, seed):
    monkeypatch.setattr(prune, "QUIET_SECONDS", 0)
    rng, gone = random.Random(seed), set()
    chats, tasks = list(range(6)), list(range(100, 106))
    project.set(output={"exports": ["messages"], "share_files": rng.random() < 0.5}, validate={"drift": False})

    def edit():
        for numbers in (chats, tasks):
            numbers.append(max(numbers) + 1)
            rng.shuffle(numbers)
        copies = [{"question": f"mark{number}X "} for number in tasks[:2]]
        project.prompts(map(chat, chats), "chats.jsonl").prompts(map(task, tasks), "tasks.jsonl")
        project.prompts([*copies, {"question": "Another"}], "copies.jsonl")
        paths = [{"path": "chats.jsonl", **rng.choice(CHATS)}, {"path": "tasks.jsonl", **rng.choice(TASKS)}]
        project.set(sources=[*paths, {"path": "copies.jsonl"}])

    def run():
        project.run()
        assert marks_in(str([row["messages"] for row in project.rows()])) == {*chats, *tasks} - gone

    for _ in range(3):
        edit()
        if (step := rng.choice(["trial", "unpublished", "run"])) == "trial":
            run_recipe(project.recipe, trial=3)
        elif step == "unpublished":
            generate(project.planned(), 0)
        else:
            run()
        edit()
        run()
        if rng.random() < 0.4:
            prune.prune(project.recipe, Connections(), apply=True, generations=False, keep=3)

        before, paid = published(project.storage), len(server.ledger)
        row = rng.choice([row for row in project.rows() if marks_in(str(row["messages"]))])
        gone |= marks_in(str(row["messages"]))
        ids = [row[rng.choice(["id", "conversation_id"])]]
        list(forget(project.recipe, Connections(), None, ids, apply=True, overlaps="remove"))
        assert published(project.storage) == {name: marks - gone for name, marks in before.items()}
        for then_run in (False, True):
            if then_run:
                run()
            texts = stored_text(project.storage, server.b.model)
            assert [key for key, text in texts.items() if marks_in(text) & gone] == []
        assert len(server.ledger) == paid
