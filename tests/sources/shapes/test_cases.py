"""Files that were once misread or refused, and other files of each kind."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.shapes.test_shapes import outline
from tests.support.project import cli
from tracemill.errors import FatalError, UsageError
from tracemill.recipe import Source
from tracemill.sources.columns.account import Columns
from tracemill.sources.rows import BadRow, NotAPrompt, Unreadable
from tracemill.sources.shapes.detect import Shapes
from tracemill.sources.shapes.script import to_script

CASES = Path(__file__).parents[2] / "data/cases"
ASK_TIDE = "user:When is high tide at Brest? |tide tool:06:10"
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}


def outlines(found):
    return [outline(prompt.script) for prompt in found.prompts]


def said(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (
            "choices.jsonl",
            {},
            [
                "user:Which of these floats?\n\nA. cork\nB. lead",
                "user:Which of these sinks?\n\nA. cork\nB. lead",
                "user:Which of these burns?\n\nA. straw\nB. stone",
            ],
        ),
        (
            "context.jsonl",
            {},
            [
                "user:The ferry leaves at nine.\n\nWhen does it leave?",
                "user:The bus leaves at ten.\n\nWhen does it leave?",
                "user:Put this into French.\n\nThe gate is shut.",
            ],
        ),
        (
            "history.jsonl",
            {},
            [
                "user:Which planet is nearest the sun? | user:And the second?",
                "user:Which month comes first? | user:And the second?",
            ],
        ),
        ("splits", {"preset": "gsm8k"}, ["user:What is 2 plus 9?"]),
        ("splits", {"split": "test"}, ["user:What is 3 plus 9?"]),
        ("nemotron.jsonl", {"preset": "nemotron"}, ["user:Name a soft cheese."]),
        (
            "openthoughts.jsonl",
            {"preset": "openthoughts"},
            ["user:Complete the function below so that it counts vowels.\n\ndef vowels(word):\n    "],
        ),
        (
            "system-not-text.jsonl",
            {},
            ["system:Answer in Welsh. user:Name a river.", "system:Answer in Welsh. user:Name a hill."],
        ),
        (
            "system-with-tools-dropped.jsonl",
            {},
            [
                "system:You work for a harbour office. Never quote prices. Answer in Welsh. "
                "user:When is high tide at Brest?"
            ],
        ),
        ("pretemplated.jsonl", {}, [f"user:What is 6 times {n}?" for n in (7, 8, 5)]),
        ("pretemplated.jsonl", {"shape": "transcript"}, [f"user:What is 6 times {n}?" for n in (7, 8, 9, 5)]),
        ("messages-as-text.jsonl", {}, ["system:Be brief. user:Name a moth.", "user:Name a beetle."]),
        ("message-per-row.jsonl", {}, ["user:How do I dry herbs?"]),
        ("inline-calls-tools-column.jsonl", {}, [ASK_TIDE, "user:When is high tide at Cork? |tide tool:07:20"]),
        (
            "hermes-name-inside.jsonl",
            {"preset": "hermes-fc"},
            ["system:Pull the facts out of each note that you are given. user:Note: we sail from Brest."],
        ),
        (
            "unused-reply-broken.jsonl",
            {"turns": "first"},
            ["user:When is high tide at Brest?", "user:When is high tide at Cork?"],
        ),
        (
            "unused-reply-broken.jsonl",
            {},
            ["user:When is high tide at Brest? |tide tool:error: bad arguments", "user:When is high tide at Cork?"],
        ),
        ("unused-reply-broken.jsonl", {"turns": "last"}, ["user:When is high tide at Cork?"]),
        ("turns.jsonl", {}, ["user:Write a couplet on rain. | user:Now make it cheerful."]),
        ("parts-value.jsonl", {}, ["user:Name a fern."]),
        ("anthropic-blocks.jsonl", {}, [ASK_TIDE]),
        ("swift-roles.jsonl", {}, [ASK_TIDE]),
        ("bfcl.jsonl", {}, ["user:When is high tide at Brest?"]),
    ],
)
def test_a_case_is_read_as(case, name, options, expected):
    assert outlines(case(name, **options)) == expected


@pytest.mark.parametrize(
    "name", ["tool-schema-lost", "bfcl", "anthropic-blocks", "swift-roles", "system-with-tools-dropped"]
)
def test_every_row_has_its_tools_schema(case, name):
    found = case(f"{name}.jsonl")
    tide = {"type": "function", "function": {"name": "tide", "description": "Next high tide.", "parameters": PORT}}
    assert [prompt.script.tools for prompt in found.prompts] == [(tide,)] * found.counts[0].read


def test_a_union_of_numbers_is_a_number(case):
    fields = case("xlam-union.jsonl", preset="xlam").prompts[0].script.tools[0]["function"]["parameters"]["properties"]
    assert (fields["scale"]["type"], fields["xs"]["type"], fields["xs"]["items"]) == (
        "number",
        "array",
        {"type": "number"},
    )


def test_parquet_lends_no_call_the_arguments_of_another(case):
    prompts = case("null-arguments.parquet", turns="last").prompts
    assert [c.arguments for p in prompts for m in p.script.opening for c in m.tool_calls] == ['{"y": 1}', '{"z": "k"}']


def test_rows_with_media_are_rejected(case):
    found = case("media-column.jsonl")
    assert len(found.prompts) == 5 and [row["position"] for row in found.rejected] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5"])
def test_no_system_turn_is_missing_from_the_ids(project_for, name):
    project, server = project_for(name)
    project.set(sources=[{"path": str(CASES / "late-system.jsonl")}]).run()
    texts = [(json.dumps(row["messages"]), server.tokenizer.decode(row["input_ids"])) for row in project.rows()]
    assert [("Welsh" in shown, "Welsh" in seen) for shown, seen in texts if "Welsh" in shown + seen] == [(True, True)]
    assert not project.rows("quarantine/")


def test_a_model_that_does_not_call_the_tool_is_not_handed_its_result(project, server):
    project.set(sources=[{"path": str(CASES / "inline-calls-tools-column.jsonl")}]).run()
    assert project.manifest.statistics.endings == {"tool_mismatch": 2} and len(server.requests) == 2


@pytest.mark.parametrize("name", ["pointer.jsonl", "pointer.txt", "pointer.parquet"])
def test_a_git_lfs_pointer(select_file, name):
    with pytest.raises(FatalError, match=r"Git LFS pointer.*git lfs pull"):
        select_file(name, (CASES / "lfs-pointer.jsonl").read_text())


def test_an_instruction_on_every_benchmark_item_is_no_evidence(project, case, rows):
    project.set(exclude=[{"path": str(CASES / "exclude-test.jsonl")}, {"path": str(CASES / "turns.jsonl")}])
    assert len(case("exclude-train.jsonl").prompts) == 3
    found = rows("Solve this. A box holds 6 jars. What do 7 boxes hold? Box it.", "Write a couplet on rain.", "Other")
    assert found.texts == ["Other"] and "box holds 6 jars what do 7 boxes hold" in found.staged[0].reading.matches


@pytest.mark.parametrize(
    ("name", "where", "selected"),
    [
        ("yaml-words.csv", "{lang: [en, no]}", 3),
        ("yaml-words.csv", "{reasoning: {none_of: [off]}}", 2),
        ("yaml-words.csv", "{reasoning: on, lang: {none_of: NO}}", 1),
        ("where.csv", "{lang: en, score: {min: 4}}", 4),
    ],
)
def test_a_filter_means_what_was_typed(project, name, where, selected):
    project.set(sources=[{"path": str(CASES / name), "where": "WHERE"}])
    project.path.write_text(project.path.read_text().replace("WHERE", where))
    assert project.planned().folder.plan().sources[name.split(".")[0]].selected == selected


def test_typed_numbers_dates_and_truths(project):
    cells = [{"code": "007"}, {"code": 7}, {"code": "2024-01-31"}, {"code": 1.1}, {"code": True}, {"code": "1.1"}]
    project.prompts([{"prompt": f"Row {n}", "meta": cell} for n, cell in enumerate(cells)])
    project.set(sources=[{"path": "set.jsonl", "where": "WHERE"}])
    project.path.write_text(project.path.read_text().replace("WHERE", "{meta.code: [007, 2024-01-31, 1.10, yes, nil]}"))
    (staged,) = project.planned().staged()
    assert staged.filtered == {"where": 2}  # 7 is not 007, and the text 1.1 is not 1.10
    assert staged.reading.warnings == ["`where` asks for meta.code: nil, which no row that was read has."]


def test_a_limit_that_is_not_met(rows, caplog):
    rows("a", "b", " a", limit=3)
    assert "the limit of 3 is not met. It gives 2 prompts" in caplog.text


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Question": "Q", "A": "x", "B": 2, "C": "z", "D": None, "Answer": "A"}, "user:Q\n\nA. x\nB. 2\nC. z"),
        ({"question": "Q", "opa": "x", "opb": "y", "cop": 1}, "user:Q\n\nA. x\nB. y"),
        ({"question": "Q", "choices": "['x' 'y']"}, "user:Q\n\nA. x\nB. y"),
        ({"question": "Q", "options": ["A)x", "B)y"]}, "user:Q\n\nA)x\nB)y"),
        ({"question": "Q", "options": "a ) 1 , b ) 2"}, "user:Q\n\na ) 1 , b ) 2"),
        ({"question": "Q A. x B. y", "choices": ["x", "y"]}, "user:Q A. x B. y"),
        ({"question": "Is 1 or 2 even?", "choices": [1, 2]}, "user:Is 1 or 2 even?\n\nA. 1\nB. 2"),
        ({"article": "It is so.", "question": "Q", "options": ["x", "y"]}, "user:It is so.\n\nQ\n\nA. x\nB. y"),
        ({"prompt": "It is so. Why?", "context": "It is so."}, "user:It is so. Why?"),
        ({"prompt": "Q", "options": {"temperature": 0.7, "stop": ["x"]}, "context": [1, 2, 3]}, "user:Q"),
        ({"prompt": "Q", "context": "production", "document": "book.pdf", "turns": 1, "b": -0.3}, "user:Q"),
        ({"prompt": "Q", "history": [{"edited": 1}], "source_video": "https://example.com/v", "table": "t"}, "user:Q"),
        ({"prompt": "Q", "answer": "A", "history": [["P", "B"], ["Q", "A"]]}, "user:P | user:Q"),
        ({"question": {"stem": "Q", "choices": [{"label": "A", "text": "x"}]}}, "user:Q\n\nA. x"),
        ({"prompt": "R", "chosen": said(("user", "Q"), ("assistant", "A"), ("user", "R"))}, "user:Q | user:R"),
        ({"instruction": "Name a moth.", "text": "### Instruction: Name a moth. ### Response: A"}, "user:Name a moth."),
        ({"text": "[gMASK]<sop><|user|>\nQ<|assistant|>\nA"}, "user:Q"),
        ({"text": "<|start|>user<|message|>Q<|end|><|start|>assistant<|channel|>final<|message|>A"}, "user:Q"),
        ({"text": "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]Q[/INST]A</s>"}, "system:S user:Q"),
        ({"text": "Q: 1+1\nA: 2\nQ: 2+2\nA:"}, "user:Q: 1+1\nA: 2\nQ: 2+2\nA:"),
        ({"prompt": "Q", "image": "python:3.11", "function": "def f(): pass"}, "user:Q"),
        ({"prompt": "Q", "params": {"input": "decoy"}}, "user:Q"),
        ({"prompt": "What does the <image> tag do in SVG?"}, "user:What does the <image> tag do in SVG?"),
        ({"prompt": "User: root has no shell. Why?"}, "user:User: root has no shell. Why?"),
        ({"prompt": '[{"name": "x"}] is this JSON?'}, 'user:[{"name": "x"}] is this JSON?'),
        ({"text": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A </s><s>[INST] R [/INST]"}, "system:S user:Q | user:R"),
        ({"text": "<bos><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>"}, "user:Q"),
        ({"text": "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"}, "user:Q"),
        ({"messages": "[{'content': 'Q', 'role': 'user'}\n {'content': 'A', 'role': 'assistant'}]"}, "user:Q"),
        (
            {"system": "S", "conversation": [{"human": "Q", "assistant": "A"}, {"human": "R", "assistant": "B"}]},
            "system:S user:Q | user:R",
        ),
        ({"chosen": said(("user", "Q"), ("assistant", "A")), "rejected": []}, "user:Q"),
        ({"custom_id": "a", "params": {"system": "S", "messages": said(("user", "Q"))}}, "system:S user:Q"),
        ({"contents": [{"role": "user", "parts": [{"text": "Q"}]}]}, "user:Q"),
        (
            {
                "responses_create_params": {
                    "prompt": None,
                    "input": [
                        {"role": "user", "content": [{"type": "input_text", "text": "Q"}]},
                        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
                        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                        {"type": "function_call_output", "call_id": "c", "output": "R"},
                    ],
                }
            },
            "user:Q assistant: tool:R",
        ),
        ({"messages": said(("user", "Q"), ("tool_call", "{oops"), ("tool", "R"), ("user", "More"))}, "user:Q"),
    ],
)
def test_another_row_of_these_kinds(rows, row, expected):
    assert outlines(rows(row)) == [expected]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"conversations": ["Q", "A", "R"]}, {"shape": "alternating"}, "user:Q | user:R"),
        ({"prompt": ["Q", "R"]}, {"shape": "turns"}, "user:Q | user:R"),
        ({"chosen": "\n\nHuman: Q\n\nAssistant: A"}, {"shape": "transcript"}, "user:Q"),
        (
            {"text": "Below is a task.\n### Instruction:\nQ\n### Input:\nI\n### Response:\nA"},
            {"shape": "transcript"},
            "user:Q\n\nI",
        ),
        ({"text": "User: Q\nAssistant: A\nSum up."}, {"shape": "text"}, "user:User: Q\nAssistant: A\nSum up."),
        ({"task": {"Steps": [{"ask": "Q"}]}}, {"prompt_column": "task.steps[0].ask"}, "user:Q"),
        ({"task": '{"dialog": [{"role": "user", "content": "Q"}]}'}, {"prompt_column": "task.dialog"}, "user:Q"),
        ({"text": "A chat. USER: Q ASSISTANT: A"}, {"shape": "transcript"}, "system:A chat. user:Q"),
        ({"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": "A"}, {"shape": "transcript"}, "user:Q"),
        ({"a.b": "Q"}, {"prompt_column": "a.b"}, "user:Q"),
        ({"question": "Q", "image": "a.png"}, {"ignore_columns": ["Image"]}, "user:Q"),
        ({"question": "Q", "context": "It is so."}, {"ignore_columns": ["context"]}, "user:Q"),
    ],
)
def test_a_row_that_the_recipe_explains(rows, row, options, expected):
    assert outlines(rows(row, **options)) == [expected]


def test_an_unknown_shape(rows):
    with pytest.raises(UsageError, match="Did you mean transcript"):
        rows("Q", shape="transcipt")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"text": "Human: Q\nAssistant: A"}, "already templated"),
        ({"text": "A chat. USER: Q ASSISTANT: A"}, "already templated"),
        ({"text": "Be kind.<｜User｜>Q<｜Assistant｜>A"}, "already templated"),
        ({"text": "Question: Q\nAnswer: A"}, "already templated"),
        ({"prompt": "[{'role': 'user', 'content': 'cut"}, "messages as text"),
        ({"query": "<img>https://example.com/a.jpg</img>What?"}, "media with <img>"),
        ({"question": "Q", "audio": {"path": None, "bytes": "UklGR" + "A" * 300}}, "media in `audio`"),
        ({"messages": said(("user", [{"type": "document", "source": {}}]))}, "not text (document)"),
        ({"prompt": "Q", "tools": [{"name": "f", "args_schema": PORT}]}, "`args_schema` where `parameters`"),
    ],
)
def test_a_rejections_reason_is_true(rows, row, reason):
    assert reason in rows(row, "One", "Two").rejected[0]["reason"]


def test_one_message_a_row_without_parents_is_refused_with_a_line_that_works(rows):
    turns = [{"dialog": 1, "role": role, "text": text} for role, text in (("user", "Q"), ("assistant", "A"))]
    with pytest.raises(FatalError, match="one message a row") as refusal:
        rows(*turns)
    assert rows(*turns, **yaml.safe_load(re.search(r"`(where: .*)`", str(refusal.value))[1])).texts == ["Q"]


@pytest.mark.parametrize(
    ("file", "options", "texts"),
    [
        ([{"instruction": "Answer.", "question": "Why?"}], {}, ["Answer.\n\nWhy?"]),
        ([{"question": "Which?", "choices": ["x", "y"]}], {"prompt_column": "question"}, ["Which?\n\nA. x\nB. y"]),
        ([{"question": "Which?", "A": "x1", "B": "y1"}], {}, ["Which?\n\nA. x1\nB. y1"]),
        ([{"question": "Q", "A": 1, "B": 2, "C": 3}], {"prompt_column": "question"}, ["Q\n\nA. 1\nB. 2\nC. 3"]),
        (
            [{"flores_passage": "It is so.", "question": "Q", **{f"mc_answer{n}": n for n in (1, 2, 3)}}],
            {},
            ["It is so.\n\nQ\n\nA. 1\nB. 2\nC. 3"],
        ),
        ([{"q": {"Stem-Text": "Q", "choices": ["x", "y"]}}], {"prompt_column": "q.stem-text"}, ["Q\n\nA. x\nB. y"]),
        ([{"prompt": "Write.", "story": "Once upon a time."}], {}, ["Once upon a time.\n\nWrite."]),
        ([{"prompt": "And now?", "history": "We spoke of tides."}], {}, ["We spoke of tides.\n\nAnd now?"]),
        ([{"question": "Who won it?", "input": "Bo did. Who won it?"}], {}, ["Who won it?\n\nBo did. Who won it?"]),
        ([{"question": "So?", "documents": ["It is.", "Not so."]}], {}, ["It is.\nNot so.\n\nSo?"]),
        (
            [{"prompt": "Triage.", "Ward (chart)": text} for text in ("He has a high fever.", "She has a sore arm.")],
            {},
            ["Triage.\n\nHe has a high fever.", "Triage.\n\nShe has a sore arm."],
        ),
        ([{"q": "Prime?", "n": n} for n in range(4)], {"template": "{{ q }}"}, [f"Prime?\n\n{n}" for n in range(4)]),
    ],
)
def test_a_column_that_seems_to_belong_stops_the_run_and_both_lines_work(rows, file, options, texts):
    with pytest.raises(FatalError, match="the prompt seems to lack a column") as refusal:
        rows(*file, **options)
    template, ignore = map(yaml.safe_load, re.findall(r"^  (\w+: .*)", str(refusal.value), re.M))
    assert rows(*file, **template).texts == texts
    assert len(rows(*file, **options, **ignore).texts) == 1


def test_plain_metadata_never_stops_a_run(rows):
    def row(n):
        prose = f"Some words that differ from row to row, {n}."
        labels = {"created_at": f"2024-01-{n + 1:02}", "annotator": "ab"[n % 2], "ppl": n / 7, "batch": f"b{n}"}
        return {"prompt": f"Q{n // 4}", "r1_response": prose, "notes": prose, "source_url": f"http://x/{n}", **labels}

    assert rows(*map(row, range(20))).texts == [f"Q{n}" for n in range(5)]


def test_check_the_log_and_the_manifest_account_for_each_column_and_show_each_shape(project):
    row = {"question": "Q", "context": "It is so.", "answer": "A", "level": 1, "mood": "calm", "spare": 1}
    project.prompts([row, {"messages": said(("user", "Hi"))}])
    project.set(sources=[{"path": "set.jsonl", "ignore_columns": ["spare"]}])
    account = (
        "in the prompt: question, context, messages; as the answer: answer; as labels: level; "
        "ignored: spare; unused: mood"
    )
    output = cli("check", project.path)
    assert output.count(account) == output.count("It is so.") == 1
    assert "(question, " in output and "(messages, " in output
    project.run()
    reading = project.manifest.sources[0].reading
    assert reading.account == account
    assert reading.examples["question"].text == "<|im_start|>user\nIt is so.\n\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("files", "options", "read"),
    [
        (["train-00.jsonl", "train-01.jsonl", "test-00.jsonl", "validation.jsonl"], {}, [0, 1]),
        (["train/a.jsonl", "test/train_times.jsonl", "dataset_dict.json", "train/cache-1f.arrow"], {}, [0]),
        (["train.jsonl", "dev.jsonl"], {"split": "validation"}, [1]),
        (["train.jsonl", "test.jsonl"], {"split": "all"}, [0, 1]),
        (["train_gen-0.jsonl", "train_sft-0.jsonl", "test_sft-0.jsonl"], {"preset": "ultrachat"}, [1]),
        (["latest.jsonl", "contest.jsonl"], {}, [0, 1]),
        (["test-0.jsonl", "test-1.jsonl"], {}, [0, 1]),
        (["dev.jsonl", "test.jsonl"], {}, "several splits"),
        (["math.jsonl", "unit_test_ideas.jsonl", "web_dev.jsonl"], {}, [0, 1, 2]),
        (["math.jsonl", "math_test.jsonl"], {}, "split: all"),
        (["trainset.jsonl", "holdout.jsonl"], {}, [0]),
        (["test.jsonl"], {"split": "train"}, "one of: test"),
        (["train.jsonl", "test.jsonl"], {"split": "dev"}, "one of: test, train"),
        (["a.jsonl"], {"split": "test"}, "neither its files' names nor"),
    ],
)
def test_a_folders_splits(project, select, files, options, read):
    for number, name in enumerate(files):
        (path := project.folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"prompt": f"Row {number}", "prompt_id": number}))
    if isinstance(read, str):
        with pytest.raises(FatalError, match=read):
            select({"path": "in", **options})
    else:
        assert sorted(select({"path": "in", **options}).texts) == [f"Row {number}" for number in read]


def test_a_split_column_with_held_out_rows_needs_a_choice(rows):
    file = [{"prompt": split, "split": split} for split in ("train", "test")]
    assert rows(*file, split="test").texts == ["test"]
    assert rows(*file, where={"Split": "train"}).texts == ["train"]
    assert rows(*file, split="all").texts == ["train", "test"]
    with pytest.raises(FatalError, match=r"its `split` column has test, train.*`split: all`"):
        rows(*file)


def test_a_split_column_counts_in_a_file_that_is_named_for_training_too(project, select):
    def texts(*splits, **options):
        project.prompts([{"prompt": split, "split": split} for split in splits], "train_sft.jsonl")
        return select({"path": "train_sft.jsonl", **options}).texts

    with pytest.raises(FatalError, match=r"its `split` column has test, train.*`where: \{split: NAME\}`"):
        texts("train", "test")
    assert texts("train", "dev", "math", split="train") == ["train", "math"]
    assert texts("train", "test", split="train_sft") == ["train"]
    assert texts("train", "test", split="train", where={"split": "test"}) == ["test"]
    assert texts("train", "test", split="all") == ["train", "test"]
    assert texts("math", "code") == ["math", "code"]
    with pytest.raises(FatalError, match="held-out rows"):
        texts(*"abcdefghijkl", "test")


def test_a_benchmark_folder_that_has_a_training_split_must_name_its_own(project, rows):
    project.set(exclude=[{"path": str(CASES / "splits")}])
    with pytest.raises(UsageError, match="several splits"):
        rows("Q")
    project.set(exclude=[{"path": str(CASES / "splits"), "split": "test"}])
    assert rows("What is 2 plus 9?", "What is 3 plus 9?").texts == ["What is 2 plus 9?"]


def test_parquet_maps_are_objects(project, select):
    kind = pa.map_(pa.string(), pa.string())
    pq.write_table(
        pa.table({"question": ["Q"], "options": pa.array([[("A", "x"), ("B", "y")]], kind)}),
        project.folder / "p.parquet",
    )
    assert select({"path": "p.parquet"}).texts == ["Q\n\nA. x\nB. y"]


@pytest.mark.parametrize(
    "choices",
    [{"text": ["x", "y", "z"], "label": [1, 0, 0]}, [{"text": "x", "is_correct": True}], {"label": 1, "text": ["x"]}],
)
def test_options_that_may_hold_the_answer_are_never_printed(rows, choices):
    with pytest.raises(FatalError, match="write a `template` that prints the parts"):
        rows({"question": "Q", "choices": choices})


def test_a_benchmarks_question_is_caught_without_its_options(project, rows):
    project.prompts([{"question": "Which gland makes insulin?", "choices": ["liver", "pancreas"]}], "bench.jsonl")
    project.set(exclude=[{"path": "bench.jsonl"}])
    assert rows("Which gland makes insulin?", "Other").texts == ["Other"]


def test_a_filter_tells_null_from_none_and_looks_into_a_list_that_is_text(rows):
    file = [{"prompt": "a", "tag": None}, {"prompt": "b", "tag": "None"}, {"prompt": "c", "tag": "['x', 'y']"}]
    assert rows(*file, where={"tag": {"none_of": ["none"]}}).texts == ["a", "c"]
    assert rows(*file, where={"tag": "y"}).texts == ["c"]


KEYS = [
    *("prompt", "question", "instruction", "input", "text", "messages", "role", "content", "type", "label", "stem"),
    *("choices", "context", "history", "tools", "function", "name", "system", "body", "chosen", "turns", "a", "b"),
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from(["", "A", "user", "It is so.", "[{'a", "text"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=12,
)


@pytest.mark.slow
@settings(max_examples=1500)
@given(st.dictionaries(st.sampled_from(KEYS), JSON, min_size=1, max_size=4))
def test_any_row_gives_a_prompt_or_a_reason(values):
    source = Source(path="/p.jsonl")
    columns = Columns(source)
    columns.see(values)
    try:
        found = Shapes(source).read(values)
        assert to_script(found, source).opening
        columns.weigh(found, 0, "row 1")
        columns.require_accounted()
    except (BadRow, NotAPrompt, Unreadable, FatalError) as refusal:
        assert str(refusal)
