"""Source rows that ask for a thinking mode of their own."""

import pytest
from transformers import AutoTokenizer

from tests.support.project import cli, last_user_turn
from tracemill.dataset.prompts import prompts_of
from tracemill.steps.prepare import prepare
from tracemill.storage.tables import read_table

OFF = {"enable_thinking": False}
ON = {"enable_thinking": True}


def call(*turns, **fields):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(turns)]
    return {"body": {"model": "m", "messages": messages, **fields}}


def plainly(text):
    return "Plainly, and at some length, 7." if text.rstrip().endswith("</think>") else None


def modes(project):
    """The own arguments of each selected prompt, and the reason of each rejected row."""
    run = project.planned()
    prompts = prompts_of(run.storage, run.folder.plan().selection)
    parts = [read_table(run.storage, part) for staged in run.staged() for part in staged.rejected_parts]
    reasons = [reason for part in parts for reason in part["reason"].to_pylist()]
    return [prompt.script.arguments for prompt in prompts], reasons


@pytest.mark.parametrize(
    ("family", "fields", "arguments"),
    [
        ("qwen3", {"chat_template_kwargs": OFF}, OFF),
        ("smollm3", {"thinking": {"type": "disabled"}}, OFF),
        ("deepseek-v3.1", {"reasoning_effort": "none"}, {"thinking": False}),
        ("deepseek-v4", {"think": False}, {"thinking": False}),
        ("gpt-oss", {"reasoning": {"effort": "high"}}, {"reasoning_effort": "high"}),
    ],
)
def test_a_rows_prompt_is_what_transformers_gives_for_its_arguments(project_for, family, fields, arguments):
    project, server = project_for(family)
    server.b.respond = plainly
    project.prompts([call("Same"), call("Same", **fields)]).run()
    tokenizer = AutoTokenizer.from_pretrained(server.b.model)
    usual = project.manifest.model["template_kwargs"]
    template = project.manifest.model["template"] or (project.folder / server.b.model / "server.template").read_text()
    for row in project.rows():
        own = arguments if row["source_id"] == "2" else {}
        expected = tokenizer.apply_chat_template(
            row["messages"][:1], chat_template=template, add_generation_prompt=True, return_dict=False, **usual | own
        )
        assert row["input_ids"][: row["prompt_tokens"]] == expected
        assert bool(row["reasoning"]) == (False not in own.values())
    assert len({tuple(request["prompt"]) for request in server.requests}) == len(project.rows()) == 2


def test_a_mode_is_shown_sampled_continued_graded_and_kept(project, server):
    server.b.respond = plainly
    rows = [call("One"), call("One", chat_template_kwargs=OFF), call("One ", think=False), call("One", think=True)]
    project.prompts([row | {"answer": "7"} for row in rows])
    source = {"path": "set.jsonl", "reference_column": "answer", "grade": "math"}
    project.set(sources=[source], validate={"max_truncated": 1, "checks": {"truncated": "keep"}})
    said = " ".join(cli("check", project.path).split())
    assert 'In set with {"enable_thinking": false}: thinking is off' in said and "temperature 0.7; top_p 0.8" in said
    project.set(sampling={"max_new_tokens": 9}).run()
    project.set(sampling=None).run()
    assert project.manifest.counts.duplicate == 2
    thinking, plain = sorted(project.rows(), key=lambda row: row["source_id"])
    assert thinking["reasoning"] and not plain["reasoning"]
    assert (plain["content"], plain["score"]) == (plainly("</think>"), 1)
    temperatures = [(r["sampling"]["temperature"], "\n\n</think>" in r["text"]) for r in server.requests]
    assert sorted(temperatures) == [(0.6, False)] * 2 + [(0.7, True)] * 2
    preflight = [check.name for check in project.manifest.servers[0].preflight]
    assert 'thinking in set with {"enable_thinking": false}' in preflight
    server.stop()
    assert project.run().kind == "unchanged"
    assert project.set(model={"template_kwargs": {"unread": 1}}).run().kind == "unchanged"


def test_the_recipes_sampling_counts_in_every_mode(project):
    project.prompts([call("One", think=False)]).set(sampling={"temperature": 0.3})
    run = project.planned()
    (mode,) = prepare(project.recipe, run.id).settings.model.modes.values()
    assert (mode.sampling["temperature"], mode.sampling["top_p"]) == (0.3, 0.8)


def test_the_checks_and_later_turns_follow_each_rows_mode(project, server):
    server.b.respond = lambda text: "No thought." if "One" in text else None
    project.prompts([call("One", "A", "Two"), call("One", "A", "Two", think=False)])
    project.set(sources=[{"path": "set.jsonl", "turns": "all"}], validate={"max_quarantined": 1}).run()
    assert {(row["source_id"], last_user_turn(row)) for row in project.rows()} == {("2", "One"), ("2", "Two")}
    assert [(row["source_id"], *row["reasons"]) for row in project.rows("quarantine/")] == [("1", "reasoning_empty")]


def test_a_mode_that_moves_between_a_row_and_its_source_costs_nothing(project, server):
    server.b.respond = plainly
    project.prompts([call("One", think=False)]).run()
    (before,) = project.rows()
    server.stop()
    copy = {"path": "set.jsonl", "name": "copy", "template_kwargs": OFF}
    for sources in ([copy], [{"path": "set.jsonl"}, copy]):
        project.set(sources=sources).run()
        assert [row["input_ids"] for row in project.rows()] == [before["input_ids"]]


def test_each_spelling_gives_one_mode(project):
    spellings = [
        {"enable_thinking": False},
        {"extra_body": {"chat_template_kwargs": {"thinking": False}}},
        {"reasoning": {"enabled": False}},
        {"additionalModelRequestFields": {"reasoningConfig": {"type": "disabled", "maxReasoningEffort": "low"}}},
        {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}},
        {"chat_template_kwargs": OFF, "reasoning_effort": "high"},
    ]
    without_effect = [{"reasoning_effort": "low"}, {"chat_template_kwargs": ON | {"unread": "text"}}]
    project.prompts([call(f"Q{number}", **fields) for number, fields in enumerate(spellings + without_effect)])
    assert modes(project) == (['{"enable_thinking": false}'] * 6 + [""] * 2, [])


@pytest.mark.parametrize("reasoning", [False, True, {"open": "<think>", "close": "</think>"}])
def test_a_row_overrules_the_recipes_reasoning(project, server, reasoning):
    server.b.respond = plainly
    project.prompts([call("On", think=True), call("Off", think=False)]).set(model={"reasoning": reasoning}).run()
    assert {last_user_turn(row): bool(row["reasoning"]) for row in project.rows()} == {"On": True, "Off": False}


@pytest.mark.parametrize(
    ("family", "fields", "path", "why"),
    [
        ("plain", {"think": True}, "think", "this model doesn't think"),
        ("deepseek-r1", {"think": False}, "think", "has no switch"),
        ("gpt-oss", {"reasoning_effort": "minimal"}, "reasoning_effort", "no effort that the template knows"),
        ("gpt-oss", {"chat_template_kwargs": {"model_identity": "Ann"}}, "chat_template_kwargs.model_identity", "text"),
        ("qwen3", {"think": True, "enable_thinking": False}, "enable_thinking", "contradicts `body.think`"),
    ],
)
def test_a_mode_that_the_model_lacks_rejects_the_row(project_for, family, fields, path, why):
    project, _ = project_for(family)
    arguments, (reason,) = modes(project.prompts([call("One", **fields), "Two"]))
    assert arguments == [""] and why in reason and f"`ignore_columns: [body.{path}]`" in reason
    project.set(sources=[{"path": "set.jsonl", "ignore_columns": [f"body.{path}"]}])
    assert modes(project) == (["", ""], [])


def test_forgetting_a_conversation_leaves_the_reply_that_another_in_its_mode_shares(project, server):
    server.b.respond = plainly
    project.prompts([call("One", "A", "Two", think=False), call("One", think=False)])
    project.set(sources=[{"path": "set.jsonl", "turns": "all"}]).run()
    server.stop()
    cli("forget", project.path, "--id", "1", "--apply")
    project.run()
    assert [(row["source_id"], row["turn"]) for row in project.rows()] == [("2", 0)]
