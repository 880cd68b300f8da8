"""Conversations that begin alike: in the rows, and in the splits."""

from collections import Counter

import pytest

from tests.support.project import questions
from tracemill.dataset.keys import conversation_id
from tracemill.steps.validate import choice


def chat(*turns, system=None):
    said = [message for turn in turns for message in (("user", turn), ("assistant", "Theirs"))][:-1]
    return {"messages": [{"role": role, "content": text} for role, text in [("system", system)] * bool(system) + said]}


def sides(project):
    return {split: project.rows(f"data/{split}") for split in ("train", "validation")}


def opening(row):
    return next(message["content"] for message in row["messages"] if message["role"] == "user").rstrip(".").lower()


@pytest.mark.parametrize(("name", "thinks"), [("qwen3", True), ("plain", False)])
def test_each_reply_is_trained_on_once(project_for, name, thinks):
    """The plain model's turns merge into one row, and the other's don't."""
    project, server = project_for(name, thinks=thinks)
    project.prompts([*(chat("Hello", question) for question in questions(40)), chat("Hello")]).run()
    trained = Counter(
        id_ for row in project.rows() for id_, mask in zip(row["input_ids"], row["loss_mask"], strict=True) if mask
    )
    assert len(server.ledger) == 41 and trained == Counter(id_ for entry in server.ledger for id_ in entry["output"])
    statistics = project.manifest.statistics
    assert (statistics.shared_turns, statistics.shared_prompts) == (40, 1)
    assert statistics.output_tokens == project.manifest.spending.published


def related(count):
    return [
        each
        for question in questions(count)
        for each in (chat(question, "Why?"), chat(question, "How?"), chat(f"{question.upper()}.", system="Be brief"))
    ]


def test_nothing_related_crosses_the_split(project):
    project.prompts(related(40)).set(output={"validation_share": 0.3}).run()
    train, validation = ({opening(row) for row in rows} for rows in sides(project).values())
    assert not train & validation and 5 < len(validation) < 20


def test_an_opening_that_most_rows_have_does_not_take_them_from_training(project):
    greeted = [chat("Good day", question) for question in questions(40, start=100)]  # it draws the validation split
    project.prompts([*greeted, *questions(20)]).set(output={"validation_share": 0.15}).run()
    assert 0 < project.manifest.splits["validation"] < 10


def test_a_set_that_was_split_by_conversation_moves_as_few_rows_as_it_can(project, server, monkeypatch):
    alone = [chat(question, "And?", system="Alone") for question in questions(30, start=100)]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(choice, "question_of", lambda script: int(conversation_id(script)[:16], 16))
        project.prompts([*related(30), *alone]).set(output={"validation_share": 0.3}).run()
    before = {row["id"]: (split, opening(row)) for split, rows in sides(project).items() for row in rows}
    crossing = Counter(before.values())
    least = sum(min(crossing["train", asked], crossing["validation", asked]) for asked in {a for _, a in crossing})
    server.stop()
    assert project.run().kind == "published"
    after = {row["id"]: (split, opening(row)) for split, rows in sides(project).items() for row in rows}
    assert len(set(after.values())) == 60 and sum(before[id_] != after[id_] for id_ in before) == least > 5
    assert project.run().kind == "unchanged"
