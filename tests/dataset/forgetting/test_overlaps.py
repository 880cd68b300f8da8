"""Rows that have a text of a forgotten row, and more or less than it besides."""

import pytest

from tests.support.project import cli, last_user_turn, not_in_ci
from tests.support.stored import holders
from tracemill.dataset.forgetting import forget
from tracemill.errors import UsageError
from tracemill.recipe.connections import Connections

SECRET = "Where on Quarry Lane does Zebulon live?"
PASSAGE = "The lane runs from the old mill to the river, and has eleven houses."
JOINED = {"template": "{{ level }}, {{ prompt }}!"}


def talk(*turns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}


# A row with the secret in it, and its source's settings.
LARGER = {
    "template": ({"level": "L1", "prompt": SECRET.upper()}, JOINED),
    "passage": ({"context": PASSAGE, "question": SECRET}, {}),
    "system": ({"system": "You are the postman.", "prompt": SECRET}, {}),
    "later turn": (talk("Hi", "Hello", SECRET), {}),
}


def two_sources(project, plain, larger, settings):
    project.prompts([*plain, "One"], "plain.jsonl")
    project.prompts([*larger, {"level": "L1", "prompt": "Two"}], "larger.jsonl")
    larger_source = {"path": "larger.jsonl", **settings}
    return project.set(sources=[{"path": "plain.jsonl"}, larger_source])


def apply(project, source, ids=("1",), overlaps=None):
    return "\n".join(forget(project.recipe, Connections(), source, ids, apply=True, overlaps=overlaps))


def asked(project):
    return sorted(map(last_user_turn, project.rows()))


@pytest.mark.parametrize("named", ["plain", "larger"])
@pytest.mark.parametrize("kind", ["template", "passage", not_in_ci("system"), not_in_ci("later turn")])
def test_a_copy_in_a_larger_row_is_refused_until_it_is_settled_and_then_goes(project, kind, named):
    row, settings = LARGER[kind]
    two_sources(project, [SECRET], [row], settings).run()
    other = next(each for each in project.rows() if each["source"] != named and each["source_id"] == "1")
    command = ("forget", project.path, "--source", named, "--id", 1, "--apply")
    assert f"{other['conversation_id']} (in {other['source']})" in cli(*command, status=2)
    assert other in project.rows() and not project.storage.list("forgotten")
    cli(*command, "--overlaps", "remove")
    assert not holders(project.storage, "Zebulon", "ZEBULON")
    project.run()
    assert len(project.rows()) == 2 and not holders(project.storage, "Zebulon", "ZEBULON")


def test_overlapping_rows_can_be_named_one_by_one_and_those_that_are_kept_stay_in_later_runs(project, server):
    rows = [{"level": level, "prompt": SECRET} for level in ("L1", "L2")]
    two_sources(project, [SECRET], rows, JOINED).run()
    ids = {last_user_turn(row): row["id"] for row in project.rows()}
    assert "and stay" in apply(project, None, [ids[SECRET], ids[f"L1, {SECRET}!"]], overlaps="keep")
    server.stop()
    project.run()
    assert asked(project) == ["L1, Two!", f"L2, {SECRET}!", "One"]


@pytest.mark.parametrize("kind", ["template", *map(not_in_ci, list(LARGER)[1:])])
def test_a_copy_that_is_joined_only_after_the_takedown_is_left_out(project, kind):
    row, settings = LARGER[kind]
    two_sources(project, [SECRET], [], settings).run()
    apply(project, "plain")
    two_sources(project, [], [row], settings).run()
    assert len(project.rows()) == 2 and not holders(project.storage, "Zebulon", "ZEBULON")


def test_a_greeting_takes_along_no_row_that_it_occurs_in_now_or_later(project):
    rows = [{"level": "Hi", "prompt": "Three"}, {"level": "L1", "prompt": "Hi there"}]
    two_sources(project, ["Hi", talk("Hi", "Hello", "Four")], rows, JOINED).run()
    apply(project, "plain", overlaps="remove")
    later = [*rows, {"level": "Hi", "prompt": "Five"}]
    two_sources(project, [talk("Hi", "Hello", "Four"), talk("Six", "Hello", "Hi")], later, JOINED).run()
    assert project.manifest.counts.selected == 7 and project.manifest.counts.filtered == 0


def test_an_instruction_that_a_source_repeats_is_no_part_of_a_takedown(project):
    instruction = "Rewrite the following question so that a child of six could understand it."
    rows = [{"instruction": instruction, "input": text} for text in (SECRET, PASSAGE, "Three")]
    project.prompts(rows[:2], "a.jsonl").set(sources=[{"path": "a.jsonl"}, {"path": "set.jsonl"}]).run()
    assert "keep a text that is common in its source" in apply(project, "a", overlaps="remove")
    assert len(project.rows()) == 6
    project.prompts(rows, "a.jsonl").run()
    apply(project, "a", ids=())
    project.prompts([{"instruction": instruction, "input": "Four"}, {"context": "So:", "question": SECRET}], "b.jsonl")
    project.set(sources=[{"path": "b.jsonl"}]).run()
    assert asked(project) == [f"{instruction}\n\nFour"]


def test_a_longer_conversation_that_has_all_of_a_row_is_refused(project):
    project.prompts([talk(SECRET, "There", PASSAGE), talk(SECRET, "There", PASSAGE, "Yes", "Thanks")]).run()
    with pytest.raises(UsageError, match="overlap"):
        apply(project, "set")


def test_a_joined_copy_that_was_stored_without_its_origins_is_found_by_its_words(project):
    two_sources(project, [SECRET], [{"level": "L1", "prompt": SECRET}], JOINED).run()
    project.storage.delete([*project.storage.list("work/origins"), *project.storage.list("work/staged")])
    with pytest.raises(UsageError, match="overlap"):
        apply(project, "plain")
    apply(project, "plain", overlaps="remove")
    assert len(project.rows()) == 2 and not holders(project.storage, "Zebulon")
