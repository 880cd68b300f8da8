"""Workbooks, JSON objects around their rows, and files that are one conversation."""

import datetime
import io
import json
import random

import openpyxl
import pytest

from tracemill.errors import FatalError


def workbook(formats=None, merged=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    for cell, number_format in (formats or {}).items():
        sheet[cell].number_format = number_format
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(data := io.BytesIO())
    return data.getvalue()


def said(prompt):
    return [(message.role, message.content) for message in prompt.script.said]


def lines(*entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def test_a_workbooks_cells_are_read_as_they_were_typed(select_file):
    answers = [72.0, 0.06, 7, 0.1 + 0.2, True, datetime.datetime(2024, 1, 31), datetime.time(2, 15), "#N/A"]
    rows = [["Questions"], [], [None, "Question", "Answer"]]
    rows += [[None, f"Line {n}_x000D_\nmore ", answer, "a note"] for n, answer in enumerate(answers)]
    content = workbook({"C5": "0%", "C6": "000"}, Notes=[["About this file"]], Data=rows)
    found = select_file("set.xlsx", content, reference_column="answer")
    assert [prompt.reference for prompt in found.prompts] == ["72", "6%", "007", "0.3", "true", "2024-01-31", "2:15"]
    assert found.texts[0] == "Line 0\nmore"
    assert [(row["position"], row["reason"]) for row in found.rejected] == [(11, "its cell C11 holds the error #N/A")]


def test_an_infinite_reference_is_not_taken_for_a_missing_one(rows):
    (prompt,) = rows({"question": "Q", "answer": float("inf")}, reference_column="answer").prompts
    assert prompt.reference == "inf"


def test_a_merged_cell_counts_in_each_of_its_rows(select_file):
    rows = [
        ["passage", "question", "answer"],
        [],
        ["Crabs walk sideways.", "Who walks?", "crabs"],
        [None, "Which animals?"],
        [],
        ["Part two"],
        [None, "No passage?", "yes"],
        ["Moths fly.", "Who flies?", "#N/A"],
        [None, "Do moths fly?", "yes"],
    ]
    content = workbook(merged=["A1:A2", "B1:B2", "A3:A5", "C3:C4", "A6:C6", "A8:A9"], Data=[*rows, [None, "Last?"]])
    found = select_file("set.xlsx", content, reference_column="answer")
    assert [(text, prompt.reference) for text, prompt in zip(found.texts, found.prompts, strict=True)] == [
        ("Crabs walk sideways.\n\nWho walks?", "crabs"),
        ("Crabs walk sideways.\n\nWhich animals?", "crabs"),
        ("No passage?", "yes"),
        ("Last?", None),
    ]
    assert [row["position"] for row in found.rejected] == [6, 8, 9] and found.counts[0].duplicate == 0
    assert "A6:C6 is merged across columns" in found.rejected[0]["reason"]


def test_one_of_several_sheets_with_prompts_has_to_be_named(select_file):
    content = workbook(Train=[["prompt"], ["A"]], Test=[["prompt"], ["B"]])
    assert select_file("set.xlsx", content, sheet="test").texts == ["B"]
    for options, message in [({}, r"several sheets have prompts \(Train, Test\)"), ({"sheet": "Trian"}, "mean Train")]:
        with pytest.raises(FatalError, match=message):
            select_file("set.xlsx", content, **options)
    with pytest.raises(FatalError, match="has no sheets"):
        select_file("set.csv", "prompt\nA\n", sheet="Train")


def test_a_damaged_workbook_is_read_rightly_or_refused(select_file):
    content, rng = workbook(Data=[["prompt"], ["A"], ["B"]]), random.Random(0)
    for _ in range(25):
        at = rng.randrange(len(content))
        damaged = rng.choice([content[:at], content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :]])
        try:
            texts = select_file("set.xlsx", damaged).texts
        except FatalError:
            continue
        assert texts == ["A", "B"]


def test_a_workbook_beside_other_data_in_a_folder_is_passed_over(project, select):
    (folder := project.folder / "data").mkdir()
    (folder / "a.xlsx").write_bytes(workbook(Data=[["prompt"], ["A"]]))
    assert select({"path": "data"}).texts == ["A"]
    (folder / "b.csv").write_text("prompt\nB\n")
    assert select({"path": "data"}).texts == ["B"]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("whole", "options", "ids"),
    [
        ({"id": "file", "tags": ["x"], "data": [{"question": "A"}, {"question": "B"}]}, {}, ["1", "2"]),
        ({"prompts": ["A", "B"]}, {}, ["1", "2"]),
        ({"q1": {"question": "A"}, "q2": {"question": "B"}}, {}, ["q1", "q2"]),
        ({"test": [{"prompt": "C"}], "train": [{"prompt": "A"}, {"prompt": "B"}]}, {"split": "train"}, ["2", "3"]),
        ({"rows": [{"ask": "A"}, {"ask": "B"}]}, {"prompt_column": "ask"}, ["1", "2"]),
    ],
)
def test_an_objects_rows_are_found(select_file, indent, whole, options, ids):
    found = select_file("set.json", json.dumps(whole, indent=indent), **options)
    assert (found.texts, found.ids) == (["A", "B"], ids)


def test_an_objects_system_prompt_is_every_rows_and_two_lists_are_refused(select_file):
    found = select_file("set.json", json.dumps({"system": "Be brief.", "data": [{"prompt": "A"}]}))
    assert said(found.prompts[0]) == [("system", "Be brief."), ("user", "A")]
    with pytest.raises(FatalError, match=r"several keys \(easy, hard\)"):
        select_file("set.json", json.dumps({"easy": [{"prompt": "A"}], "hard": [{"prompt": "B"}]}))


def test_an_object_may_be_larger_than_a_row(select_file):
    rows = [{"prompt": f"Q{n}", "answer": "x" * 100_000} for n in range(200)]
    assert len(select_file("set.json", json.dumps({"data": rows})).prompts) == 200


CHAT = [{"role": role, "content": text} for role, text in (("user", "A"), ("assistant", "x"), ("user", "B"))]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("chat.json", json.dumps(CHAT, indent=1), {}),
        ("chat.jsonl", lines(*CHAT), {"shape": "messages"}),
        ("run.traj", json.dumps({"trajectory": [{"action": "ls"}], "history": CHAT, "info": {}}, indent=1), {}),
    ],
)
def test_a_file_may_be_one_conversation(select_file, name, content, options):
    (prompt,) = select_file(name, content, **options).prompts
    assert said(prompt) == [("user", "A"), ("user", "B")]


def test_messages_that_the_recipe_takes_one_by_one_stay_rows(select_file):
    found = select_file("chat.json", json.dumps(CHAT), prompt_column="content", where={"role": "user"})
    assert found.texts == ["A", "B"]


def test_claude_codes_log_gives_what_the_model_saw(select_file):
    def entry(id_, parent, role, content, **more):
        return {"uuid": id_, "parentUuid": parent, "type": role, "message": {"role": role, "content": content}, **more}

    log = lines(
        {"type": "summary", "summary": "A title"},
        entry("1", None, "user", "List it"),
        entry("2", "1", "assistant", [{"type": "tool_use", "id": "t", "name": "ls", "input": {}}]),
        entry("s", None, "user", "A subagent's task", isSidechain=True),
        entry("3", "2", "user", [{"type": "tool_result", "tool_use_id": "t", "content": "a.py"}]),
        entry("4", "3", "assistant", [{"type": "text", "text": "One file."}]),
        entry("5", "4", "user", "Taken back"),
        entry("6", "5", "assistant", [{"type": "text", "text": "Gone too."}]),
        entry("7", "4", "user", "Open it"),
        entry("8", "x", "user", "So far: a.py", isCompactSummary=True),
    )
    first, second = select_file("session.jsonl", log).prompts
    assert said(first) == [("user", "List it"), ("tool", "a.py"), ("user", "Open it")]
    assert said(second) == [("user", "So far: a.py")]
    with pytest.raises(FatalError, match="its conversation has a gap"):
        select_file("session.jsonl", log.replace('"One file."', '"One'))


def test_codexs_log_gives_what_the_model_saw(select_file):
    def item(**payload):
        return {"type": "response_item", "payload": payload}

    log = lines(
        {"type": "session_meta", "payload": {"base_instructions": {"text": "You code."}}},
        item(type="message", role="user", content=[{"type": "input_text", "text": "List it"}]),
        {"type": "event_msg", "payload": {"type": "user_message", "message": "List it"}},
        item(type="function_call", name="ls", arguments="{}", call_id="c"),
        item(type="function_call_output", call_id="c", output="a.py"),
        {"type": "compacted", "payload": {}},
        item(type="message", role="user", content=[{"type": "input_text", "text": "Later"}]),
    )
    (prompt,) = select_file("rollout.jsonl", log).prompts
    assert said(prompt) == [("system", "You code."), ("user", "List it"), ("tool", "a.py")]
