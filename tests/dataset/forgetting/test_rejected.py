"""Takedowns of rows that were rejected, and so never became prompts."""

import re

import pytest

from tests.support.project import last_user_turn, questions
from tests.support.stored import holders
from tracemill.dataset.forgetting import forget
from tracemill.errors import UsageError
from tracemill.recipe.connections import Connections

SECRET = "Where on Quarry Lane does Zebulon live?"
SYSTEM = "You are the postman of a small town, and you know every house in it."


def apply(project, id_, overlaps=None):
    return "\n".join(forget(project.recipe, Connections(), None, [id_], apply=True, overlaps=overlaps))


def talk(id_, role, text):
    return {"id": id_, "messages": [{"role": "system", "content": SYSTEM}, {"role": role, "content": text}]}


@pytest.mark.parametrize("kind", ["staged", "no longer staged", "not JSON"])
def test_a_number_that_a_prompt_and_a_rejected_row_have_had_is_refused_and_either_can_be_named(project, kind):
    project.run()
    project.prompts([*questions(4), {"messages": [{"role": "wizard", "content": SECRET}]}, "Question 4"])
    if kind == "not JSON":
        file = project.folder / "set.jsonl"
        file.write_text(file.read_text().replace('"wizard"', "wizard"))
    project.run()
    if kind == "no longer staged":
        project.storage.delete(project.storage.list("work/staged"))

    with pytest.raises(UsageError, match="names several") as refusal:
        apply(project, "5")
    (prompt,) = re.findall(r"(\w+) \(in set\)", str(refusal.value))
    (rejected,) = re.findall(r"(\w+) \(rejected in set: set.jsonl, row 5: ", str(refusal.value))

    said = apply(project, rejected)
    assert said.count("has 1 rejected row") == 1 and ("Delete it from its source" in said) == (kind != "staged")
    assert len(project.rows()) == 5 and not project.rows("rejected/")
    apply(project, prompt)
    assert sorted(map(last_user_turn, project.rows())) == questions(4)


def test_a_rejected_row_leaves_the_versions_and_stays_out_of_later_runs_even_if_it_is_mended(project):
    good = [talk(f"g{number}", "user", text) for number, text in enumerate(questions(4))]
    bad, empty = talk("ticket-7", "zebulon", SECRET), {"id": "empty", "prompt": ""}
    project.prompts([*good, bad, empty]).run()
    assert holders(project.storage, "ticket-7") and "zebulon" in project.rows("rejected/")[0]["reason"]

    def assert_gone(rejected):
        counts = project.manifest.counts
        assert [row["source_id"] for row in project.rows("rejected/")] == rejected
        assert (counts.published, counts.rejected, counts.filtered) == (4, len(rejected), 1)
        assert not holders(project.storage, "ticket-7", "zebulon", "Zebulon")

    apply(project, "ticket-7")
    assert_gone(["empty"])
    other = talk("other", "wizard", "Which house?")  # with the same system prompt
    for again in (bad, talk("ticket-7", "user", SECRET)):
        project.prompts([*good, again, other]).run()
        assert_gone(["other"])
        assert holders(project.storage, "Which house?")  # it can still be searched for


def test_a_published_copy_of_a_rejected_rows_question_has_to_be_settled(project):
    project.prompts([talk("copy", "user", SECRET), talk("own", "user", "Hi"), talk("bad", "wizard", SECRET)]).run()
    with pytest.raises(UsageError, match="Other rows overlap"):
        apply(project, "bad")
    apply(project, "bad", overlaps="remove")
    assert [row["source_id"] for row in project.rows()] == ["own"] and not holders(project.storage, "Zebulon")
