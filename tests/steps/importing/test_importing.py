"""Old replies, from their file to a published version."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.project import Project, cli, last_user_turn, questions
from tests.support.scripted import load_tokenizer
from tracemill.client.authorship import compare, surprises
from tracemill.dataset import imports, journal, makers
from tracemill.dataset.forgetting import forget
from tracemill.dataset.prune import prune
from tracemill.dataset.runs.results import Projection
from tracemill.dataset.versions.public import public_manifest
from tracemill.dataset.versions.reader import open_version
from tracemill.errors import FatalError, UsageError
from tracemill.recipe import load_recipe
from tracemill.recipe.connections import Connections
from tracemill.steps.importing import import_replies
from tracemill.steps.pipeline import conclude, run_recipe
from tracemill.steps.run import current_run
from tracemill.storage import open_storage
from tracemill.storage.hold import Hold

DATA = Path(__file__).parents[2] / "data"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY = "<think>\nAn old thought.\n</think>\n\nAn old answer."
END = "<|im_end|>"


def conversation(*turns):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]


@pytest.fixture
def ids(model):
    """A row as an old script would have stored it, made with transformers alone."""
    tokenizer = load_tokenizer(str(model("qwen3")))

    def row(*turns, reply=REPLY + END):
        prompt = tokenizer.apply_chat_template(conversation(*turns), add_generation_prompt=True, return_dict=False)
        return {"prompt_ids": prompt, "output_ids": tokenizer.encode(reply, add_special_tokens=False)}

    return row


def take(project, rows, **options):
    project.prompts(rows, "old.jsonl")
    return import_replies(project.recipe, [project.folder / "old.jsonl"], **{"sampling": "recipe"} | options)


def reasons(account):
    return " | ".join(left.reason for left in account.left)


def stored(project):
    return {key: project.storage.get(key) for key in project.storage.list("") if not key.startswith("work/holds")}


def origins(project):
    return {last_user_turn(row): row["origin"] for row in project.rows()}


def test_old_replies_are_published_beside_new_ones_and_are_not_paid_for(project, server, ids):
    old = [ids("Question 0"), ids("Question 1"), ids("Another question")]
    text = {"prompt": "Question 2", "reasoning": "An old thought.", "content": "An old answer."}
    project.prompts([*old, text], "old.jsonl")
    command = ["import", project.path, project.folder / "old.jsonl", "--sampling", "recipe"]
    listing = cli(*command)
    assert "Would take 2 of 4" in listing and "--retokenize" in listing and "Another question" in listing
    assert "old.jsonl, row 3" in listing and not stored(project)

    session = take(project, [*old, text], retokenize=True, apply=True).session
    before = stored(project)
    again = take(project, [*old, text], retokenize=True, apply=True)
    assert (again.taken, again.left[0].replies, stored(project)) == (0, 3, before)

    project.run()
    assert list(map(origins(project).get, questions(5))) == [*["imported"] * 2, "retokenized", *["generated"] * 2]
    rows = {last_user_turn(row): row for row in project.rows()}
    for question in questions(3):
        assert rows[question]["input_ids"] == ids(question)["prompt_ids"] + ids(question)["output_ids"]
    manifest = project.manifest
    assert (manifest.statistics.imported, manifest.statistics.retokenized, len(server.requests)) == (2, 1, 2)
    assert manifest.spending.published == sum(len(reply["output"]) for reply in server.replies)
    assert manifest.spending.unused == 0
    version = open_version(project.recipe.uri)
    card = version.read(version.files("README.md")[0]).decode()
    assert "with their exact ids: 2" in card and f"a sample of `{session}`" in card

    assert "old.jsonl" in str(manifest) and "old.jsonl" not in str(public_manifest(manifest))

    assert "its 3 generations" in cli("discard", session)
    project.run()
    assert set(origins(project).values()) == {"generated"} and project.manifest.spending.discarded == 0


def test_replies_of_another_model_stop_a_run_that_has_nothing_to_generate(project_for, ids):
    project, server = project_for("qwen3", misscored="An old")
    session = take(project, [ids(question) for question in questions(5)], apply=True).session
    with pytest.raises(FatalError, match=f"No server has scored the replies of {session}"):
        conclude(project.planned())  # as `tracemill finish` does
    with pytest.raises(FatalError, match=f"less likely each.*tracemill discard {session}"):
        project.run()
    assert not project.storage.exists("latest.json") and not server.requests

    makers.accept(project.storage, session)
    server.stop()
    project.run()
    assert len(project.rows()) == 5 and "Another model may have written" in project.manifest.cautions[0]


def test_a_passed_import_needs_no_server_again_unless_its_scorer_is_discarded(project, server, ids):
    take(project, [ids(question) for question in questions(5)], apply=True)
    project.run()
    server.stop()
    assert project.run().kind == "unchanged" and project.manifest.spending.published == 0
    (imported,) = project.manifest.servers
    journal.retire(project.storage, imported.imported.scored_by)
    with pytest.raises(FatalError, match="No server has scored"):
        conclude(project.planned())


def test_a_cut_reply_is_continued_and_only_the_rest_is_paid_for(project, server, ids):
    whole = ids("Question 0")
    server.begun[tuple(whole["prompt_ids"])] = [
        {"prompt": whole["prompt_ids"], "output": whole["output_ids"], "since": 0}
    ]
    account = take(project.prompts(questions(1)), [whole | {"output_ids": whole["output_ids"][:9]}], apply=True)
    project.run()
    (row,) = project.rows()
    assert account.cut == 1 and [request["prompt"] for request in server.requests] == [
        row["input_ids"][: row["prompt_tokens"] + 9]
    ]
    assert (row["origin"], row["input_ids"]) == ("imported", whole["prompt_ids"] + whole["output_ids"])
    assert project.manifest.spending.published == len(whole["output_ids"]) - 9
    assert account.session in {session.id for session in project.manifest.servers}


def test_turns_and_samples_are_filled_in_order_and_each_reply_once(project, server, ids):
    other = "<think>\nA second thought.\n</think>\n\nA second answer."
    project.prompts([{"messages": conversation("One", "", "Two", "")}]).set(sampling={"samples": 3})
    rows = [ids("One", "An old answer.", "Two"), ids("One"), ids("One"), ids("One", reply=other + END)]
    account = take(project, [*rows, ids("One", "Not said", "Two")], apply=True)
    assert account.taken == 3 and "stored already" in reasons(account) and "follows a turn" in reasons(account)
    assert take(project, rows, apply=True).taken == 0
    project.run()
    imported = {(row["sample"], row["turn"]) for row in project.rows() if row["origin"] == "imported"}
    assert imported == {(0, 0), (0, 1), (1, 0)} and len(server.requests) == 3


def test_short_replies_that_came_out_equal_fill_a_sample_each(project_for):
    project, _ = project_for("plain", thinks=False)
    project.prompts(["Q"]).set(sampling={"samples": 4})
    rows = [{"prompt": "Q", "content": answer} for answer in "BBCB"]
    assert take(project, rows[:2], retokenize=True, apply=True).taken == 2
    assert take(project, rows, retokenize=True, apply=True).taken == 2
    assert take(project.set(sampling={"samples": 8}), rows, retokenize=True).taken == 0


def test_a_text_goes_to_the_prompt_with_its_earlier_tool_calls(project):
    def asked(city):
        call = {"id": "1", "type": "function", "function": {"name": "book", "arguments": json.dumps({"city": city})}}
        result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
        messages = [*conversation("Book it"), {"role": "assistant", "content": "", "tool_calls": [call]}, result]
        return {"model": "m", "messages": messages, "tools": [{"type": "function", "function": {"name": "book"}}]}

    project.prompts([asked("Oslo"), asked("Rome")])
    row = {"request": asked("Rome"), "response": {"choices": [{"message": {"content": REPLY}}]}}
    account = take(project, [row], retokenize=True, apply=True)
    assert account.taken == 1, reasons(account)
    (file,) = journal.compact(project.storage)
    (trace,) = journal.read_traces(project.storage, file).values()
    assert "Rome" in trace.messages[1].tool_calls[0].arguments


def test_a_server_that_cannot_score_leaves_the_choice_to_accept(project_for, ids):
    project, _ = project_for("qwen3", logprobs=None)
    session = take(project.prompts(["Q"]), [ids("Q")], apply=True).session
    with pytest.raises(FatalError, match=f"would score none of them.*accept {session}"):
        project.run()
    makers.accept(project.storage, session)
    assert project.run().kind == "published"


def test_an_import_without_replies_needs_no_scoring(project, ids):
    session = take(project, [ids("Question 0")], apply=True).session
    assert [each.id for each in imports.waiting(project.storage)] == [session]
    project.storage.delete(project.storage.list("work/journal"))  # as a kill before its first file leaves it
    assert not imports.waiting(project.storage)


def test_a_wrong_server_that_refused_an_import_does_not_keep_the_right_one_out(project_for, serve, ids):
    project, _ = project_for("qwen3", misscored="An old", weights=1)
    take(project, [ids(question) for question in questions(5)], apply=True)
    with pytest.raises(FatalError, match="less likely each"):
        project.run()
    assert project.attach(serve()).run().kind == "published"


def test_a_row_of_several_turns_has_the_least_proven_origin(project_for):
    project, _ = project_for("plain", thinks=False)
    project.prompts([{"messages": conversation("One", "", "Two", "", "Three", "")}])
    account = take(project, [{"messages": conversation("One", "Uno.", "Two", "Dos.")}], retokenize=True, apply=True)
    project.run()
    (row,) = project.rows()
    assert (account.retokenized, row["turn"], row["origin"]) == (2, 2, "retokenized")
    assert [message["content"] for message in row["messages"][1:4:2]] == ["Uno.", "Dos."]


def test_imported_replies_meet_the_checks_and_the_grader(project, ids):
    project.prompts([{"prompt": question, "right": "7"} for question in questions(3)])
    source = {"path": "set.jsonl", "reference_column": "right", "grade": "exact"}
    project.set(sources=[source], validate={"max_quarantined": 0.5})
    replies = ["<think>\nHm\n</think>\n\n7", "<think>\nHm\n</think>\n\n8", "<think>\nHm"]
    take(project, [ids(f"Question {n}", reply=reply + END) for n, reply in enumerate(replies)], apply=True)
    project.run()
    assert {row["content"]: row["score"] for row in project.rows()} == {"7": 1, "8": 0}
    assert [(row["reasons"], row["origin"]) for row in project.rows("quarantine/")] == [
        (["reasoning_unclosed"], "imported")
    ]


def test_forget_reaches_replies_that_were_never_published_and_pruning_does_not(project, ids):
    rows = [ids(question) for question in questions(3)]
    project.prompts([{"id": f"q{n}", "prompt": question} for n, question in enumerate(questions(3))])
    take(project, rows, apply=True)
    list(forget(project.recipe, Connections(), None, ["q0"], apply=True))
    prune(project.recipe, Connections(), apply=True, generations=True)
    assert sorted(project.journalled_prompts()) == sorted(row["prompt_ids"] for row in rows[1:])
    assert take(project, rows, apply=True).taken == 0

    project.run()
    list(forget(project.recipe, Connections(), None, ["q1"], apply=True))
    assert origins(project) == {"Question 2": "imported"} and project.manifest.statistics.imported == 1


def test_an_import_is_refused_beside_a_run(project, ids):
    Hold(project.storage, "a-run").take()
    with pytest.raises(FatalError, match="a-run is under way"):
        take(project, [ids("Question 0")], apply=True)
    assert take(project, [ids("Question 0")]).taken == 1


def test_the_date_that_a_template_was_told_is_kept_for_the_run(project_for, monkeypatch):
    project, server = project_for("gpt-oss")
    monkeypatch.setattr("tracemill.dataset.state._today", lambda: "2020-02-02")
    take(project.prompts(["Q"]), [{"prompt": "Q", "reasoning": "Hm", "content": "A"}], retokenize=True, apply=True)
    monkeypatch.setattr("tracemill.dataset.state._today", lambda: "2020-02-03")
    project.run()
    assert origins(project) == {"Q": "retokenized"} and not server.requests


def test_each_form_of_ids_is_read_and_each_unsound_row_is_left_with_its_reason(project, ids):
    def masked(question, name, off=0, padding=0):
        prompt, output = ids(question).values()
        mask = [off] * len(prompt) + (output if name == "labels" else [1] * len(output)) + [off] * padding
        return {"input_ids": prompt + output + [1] * padding, name: mask}

    prompt, output = ids("Question 3").values()
    sound = [
        masked("Question 0", "loss_mask"),
        masked("Question 1", "labels", off=-100),
        {name: json.dumps(value) for name, value in ids("Question 2").items()},  # as a CSV has them
        {"prompt_token_ids": prompt, "choices": [{"token_ids": output, "message": {"content": "A"}}]},
    ]
    free = ids("Question 4")
    unsound = {
        "padded": masked("Question 4", "loss_mask", padding=1),
        "not as long": {"input_ids": [1, 2], "loss_mask": [1]},
        "outside this model's vocabulary": free | {"output_ids": [10**6]},
        "not a list of ids": free | {"output_ids": [1.5]},
        "--log-requests-level 3": free | {"output_ids": [1, "...", 2]},
        "after a stop token": ids("Question 4", reply=f"{REPLY}{END}\n"),
        "as the server has counted": free | {"usage": {"completion_tokens": 999}},
        "NaN": free | {"finish_reason": {"type": "stop", "matched": "NaN happened"}},
        "`regex`": free | {"sampling_params": {"regex": "a+"}},
        "`response_format`": free | {"body": {"response_format": {"type": "json_object"}}},
        "no reply": free | {"output_ids": []},
        "no `prompt_ids`": {"output_ids": [1]},
        "not those that the recipe would send": free | {"prompt_ids": free["prompt_ids"][1:]},
    }
    account = take(project, [*sound, *unsound.values()])
    assert account.imported == 4
    assert [words in left.reason for words, left in zip(unsound, account.left, strict=True)] == [True] * len(unsound)

    pq.write_table(pa.Table.from_pylist([free]), project.folder / "old.parquet")
    assert import_replies(project.recipe, [project.folder / "old.parquet"], sampling="recipe").taken == 1
    with pytest.raises(UsageError, match="holds no replies"):
        take(project, ["Question 0"])


@pytest.mark.parametrize(
    ("told", "stated", "reason"),
    [
        ({"temperature": 0.6, "top_p": 0.95, "top_k": 0}, None, ""),
        ({"metadata": {"sampling_params": {"temperature": 0.6}}}, "top_p=0.95", ""),
        ({}, "temperature=0.6, top_p=0.95", ""),
        ({"temperature": 0.6}, None, "doesn't tell all of its sampling"),
        ({}, "temperature=0.6", "top_p 1, where the recipe has top_p 0.95"),
        ({"body": {"temperature": 0}}, "recipe", "temperature 0, where the recipe has temperature 0.6"),
        ({"presence_penalty": 1.5}, "recipe", "presence_penalty 1.5"),
    ],
)
def test_a_reply_is_taken_only_if_it_was_drawn_as_the_recipe_asks(project, ids, told, stated, reason):
    project.set(sampling={"temperature": 0.6, "top_p": 0.95, "top_k": -1})
    account = take(project, [ids("Question 0") | told], sampling=stated)
    assert account.taken == (not reason) and reason in reasons(account)


@pytest.mark.parametrize("stated", ["temprature=1", "temperature=hot", "top_p=7", "0.6"])
def test_a_wrong_statement_of_the_sampling_is_refused(project, stated):
    with pytest.raises(UsageError, match="Write `--sampling temperature"):
        take(project, [], sampling=stated)


def test_text_is_rebuilt_wherever_its_thought_sits_and_left_if_that_is_gone(project, ids):
    sound = [
        {"prompt": "Question 0", "content": REPLY + END, "stop": [END]},
        {"prompt": "Question 1", "reasoning": "", "content": REPLY.removeprefix("<think>\n")},
        {"prompt": "Question 2", "reasoning": "\nAn old thought.\n", "content": "\n\nAn old answer."},
        {"conversations": [{"from": "human", "value": "Question 3"}, {"from": "gpt", "value": REPLY}]},
        {"custom_id": "q4", "response": {"body": {"choices": [{"message": {"content": REPLY}}]}}},
    ]
    free = {"prompt": "Question 5", "content": REPLY}
    unsound = {
        "reasoning is gone": free | {"content": "An old answer."},
        "calls a tool": free | {"tool_calls": [{}]},
        "holds <|im_start|>": free | {"content": REPLY + "<|im_start|>"},
        "a part of it is gone": free | {"usage": {"completion_tokens": 999}},
        "content_filter": free | {"finish_reason": "content_filter"},
        "a stop string": free | {"sampling_params": {"stop": ["\n\n"]}},
        "messages are not those": free | {"system": "Be brief."},
        "another mode": free | {"chat_template_kwargs": {"enable_thinking": False}},
        "not that of exactly one": {"id": "twice", "content": REPLY},
        "half of a character": free | {"content": "\ud800"},
    }
    names = ["q0", "q1", "q2", "q3", "q4", "twice", "twice"]
    project.prompts([{"id": name, "prompt": question} for name, question in zip(names, questions(7), strict=True)])
    account = take(project, [*sound, *unsound.values()], retokenize=True, apply=True)
    assert [words in left.reason for words, left in zip(unsound, account.left, strict=True)] == [True] * len(unsound)
    (file,) = journal.compact(project.storage)
    outputs = [trace.output_ids.tolist() for trace in journal.read_traces(project.storage, file).values()]
    assert outputs == [ids("Q")["output_ids"]] * 5


def test_the_longest_texts_of_each_file_get_no_stop_token_unless_their_rows_say_that_they_ended(project):
    def row(number, words, **told):
        return {"messages": conversation(f"Question {number}", REPLY + numbers(words))} | told

    def numbers(count):
        return "".join(f" {number % 9}{number % 7}" for number in range(count))

    files = {
        "a.jsonl": [row(0, 60), row(1, 59), row(2, 40), row(3, 60, finish_reason="stop")],
        "b.jsonl": [row(4, 40), row(5, 20)],
        "c.jsonl": [row(6, 1)],
        "d.jsonl": [row(7, 40), row(8, 60, finish_reason="stop")],
        "again.jsonl": [row(0, 60, finish_reason="stop")],
    }
    for name, rows in files.items():
        project.prompts(rows, name)
    project.prompts(questions(9)).set(sampling={"samples": 2})
    paths = [project.folder / name for name in files]
    account = import_replies(project.recipe, paths, sampling="recipe", retokenize=True, apply=True)
    assert (account.taken, account.cut, reasons(account)) == (9, 3, "the same reply is stored already")
    (file,) = journal.compact(project.storage)
    traces = journal.read_traces(project.storage, file).values()
    cut = [trace.messages[-1].content for trace in traces if trace.generation.finish_reason == "length"]
    assert sorted(cut) == ["Question 0", "Question 1", "Question 4"]


def test_half_of_a_character_in_an_earlier_turn_leaves_the_row(project):
    turns = conversation("Question 0", "\ud800", "And then?", REPLY)
    assert "half of a character" in reasons(take(project, [{"messages": turns}], retokenize=True))


def test_a_reply_is_never_matched_by_its_rows_number(project):
    assert take(project, [{"id": 1, "content": REPLY}], retokenize=True).taken == 0


@pytest.mark.parametrize(
    ("name", "settings", "written"),
    [
        ("qwen3-thinking-2507", {}, "Hm\n</think>\n\nA<|im_end|>"),
        ("deepseek-r1", {}, "Hm\n</think>\n\nA<｜end▁of▁sentence｜>"),
        ("glm-4.7", {}, "Hm</think>A<|user|>"),
        (
            "gpt-oss",
            {},
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
        ),
        ("mistral-medium", {}, "[THINK]Hm[/THINK]A</s>"),
        ("qwen3", {"reasoning": False}, None),
    ],
)
def test_text_is_laid_out_as_each_family_writes_it(tmp_path, model, name, settings, written):
    project = Project(tmp_path, model(name)).set(model=settings).prompts(["Q"])
    account = take(project, [{"prompt": "Q", "reasoning": "Hm", "content": "A"}], retokenize=True, apply=True)
    files = journal.compact(project.storage)
    traces = [trace for file in files for trace in journal.read_traces(project.storage, file).values()]
    texts = [load_tokenizer(str(model(name))).decode(trace.output_ids.tolist()) for trace in traces]
    assert texts == [written] if written else "the recipe's replies have none" in reasons(account)


def test_sglangs_own_log_is_a_source_that_points_to_import_and_is_then_imported(tmp_path):
    log = DATA / "cases/sglang-1.0.1-requests.log"
    lines = [line for line in log.read_text().splitlines() if re.search("Name a (moth|crab)|cath", line)]
    project = Project(tmp_path, SMOL)
    (tmp_path / "set.jsonl").write_text("\n".join(lines))
    assert "`tracemill import RECIPE FILE`" in project.planned().staged()[0].reading.warnings[0]
    account = import_replies(project.recipe, [log], retokenize=True, apply=True)
    (file,) = journal.compact(project.storage)
    found = {trace.messages[-1].content: trace for trace in journal.read_traces(project.storage, file).values()}
    assert found["dog"].output_ids.tolist() == [102, 951, 2] and found["dog"].generation.finish_reason == "stop"
    assert found["Name a crab."].output_ids.tolist() == [49, 24541, 28]
    assert "temperature 0.2, where the recipe has temperature 1" in reasons(account)


def test_speculators_own_output_is_imported(tmp_path):
    file = DATA / "captures/speculators-0.9.0.jsonl"
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    asked = [row["text"].partition("user\n")[2].partition(END)[0] for row in rows]
    project = Project(tmp_path, SMOL).prompts(asked)
    assert import_replies(project.recipe, [file], apply=True).imported == len(rows)
    (stored_file,) = journal.compact(project.storage)
    traces = journal.read_traces(project.storage, stored_file).values()
    assert [[*trace.prompt_ids, *trace.output_ids] for trace in traces] == [row["input_ids"] for row in rows]


def test_a_top_up_of_a_released_version_has_the_origin_in_every_shard(tmp_path, serve):
    """That version shares its files, and its shards have no such column."""
    folder = shutil.copytree(DATA / "format-1", tmp_path / "sample")
    shutil.copytree(DATA / "format-1-curated", folder, dirs_exist_ok=True)
    server = serve(folder / "model")
    recipe = load_recipe(folder / "curated.yaml")
    recipe = recipe.model_copy(update={"server": recipe.server.model_copy(update={"urls": [server.url]})})
    row = json.loads((folder / "curated.jsonl").read_text().splitlines()[0])
    with (folder / "curated.jsonl").open("a") as file:
        file.write(json.dumps(row | {"question": "Another question"}) + "\n")
    with pytest.raises(FatalError, match="not the model") as refusal:  # another server made the stored replies
        run_recipe(recipe)
    makers.accept(open_storage(recipe.uri), re.search(r"accept (\w+)", str(refusal.value))[1])
    run_recipe(recipe)
    version = open_version(recipe.uri)
    tables = [version.table(file) for file in version.manifest.files if file.holds_replies]
    assert {table.column_names[-1] for table in tables} == {"origin"} and len(server.requests) == 1
    assert {origin for table in tables for origin in table["origin"].to_pylist()} == {"generated"}


@pytest.mark.parametrize(
    ("temperature", "drawn_at", "noise", "agrees"),
    [(1, 1, 0, True), (0.6, 0.6, 0.1, True), (1, 1, 1, False), (1, 0.6, 0, False), (0.6, 1, 0, False)],
)
def test_the_comparison_tells_another_model_or_temperature_from_rounding(temperature, drawn_at, noise, agrees):
    """A model of 200 ids, whose logits at each place are random. `noise` is added to those of the imported replies."""
    chance = np.random.default_rng(0)

    def reply(drawn_at, noise):
        logits = 3 * chance.standard_normal((128, 200))
        drawn = (logits + noise * chance.standard_normal(logits.shape)) / drawn_at + chance.gumbel(size=logits.shape)
        logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        places = [{id_: row[id_] for id_ in np.argsort(row)[-20:]} for row in logprobs]
        return surprises(drawn.argmax(axis=1), places, temperature)

    assert compare([reply(drawn_at, noise) - reply(temperature, 0) for _ in range(16)]).agrees == agrees


def test_imported_replies_count_towards_a_target_in_tokens(project, server, ids):
    rows = [ids(question) for question in questions(4, start=1)]
    project.set(sources=[{"path": "set.jsonl", "tokens": 3 * len(rows[0]["output_ids"])}])
    take(project, rows, apply=True)
    project.run()
    assert list(origins(project).values()) == ["imported"] * 3 and not server.requests


@pytest.fixture
def large(project, monkeypatch):
    """A source of which a limit spares reading most."""
    monkeypatch.setattr("tracemill.steps.stage.stager.LEAST_ROWS", 0)
    monkeypatch.setattr("tracemill.steps.stage.scripts.LEAST_SAMPLED_ROWS", 0)
    monkeypatch.setattr("tracemill.steps.stage.extent._LEAST_STEP", 4)
    pq.write_table(pa.table({"prompt": questions(50)}), project.folder / "set.parquet", row_group_size=5)
    return project.prompts(questions(50)).set(sources=[{"path": "set.jsonl", "limit": 4}])


@pytest.mark.parametrize(
    "source",
    [
        {"path": "set.jsonl", "limit": 4},
        {"path": "set.parquet", "limit": 4, "shuffle": True},
        {"path": "set.jsonl", "tokens": 200},
    ],
)
def test_replies_are_matched_and_published_wherever_in_a_large_source_their_prompts_are(large, server, ids, source):
    asked = ["Question 0", "Question 30", "Question 49"]
    run_recipe(large.set(sources=[source]).recipe, trial=1)  # which stages a part
    asked = [question for question in asked if question not in str(server.requests)]
    rows = [*map(ids, asked), ids("Another question")]
    assert take(large, rows, within_limits=True).taken < len(asked)
    account = take(large, rows, apply=True)
    assert account.taken == len(asked) and [left.replies for left in account.left] == [1] and not account.unread_sources
    assert not take(large, rows, apply=True).taken
    large.run()
    assert sorted(question for question, origin in origins(large).items() if origin == "imported") == asked


def test_a_large_source_is_read_on_only_for_a_reply_that_matches_no_prompt(large, ids, caplog):
    caplog.set_level("INFO")
    take(large, [ids("Question 0"), ids("Question 0", reply=f"{REPLY} Again.{END}")])
    assert "is read" not in caplog.text
    rows = [ids("Question 0"), ids("Question 49")]
    assert take(large, rows, within_limits=True).unread_sources == ["set"] and "is read" not in caplog.text
    assert take(large, rows).taken == 2 and "1 reply matches no prompt so far, so all of set is read" in caplog.text


def test_a_fault_beyond_the_limit_names_the_way_around_it(large, ids):
    large.prompts([*questions(10), *[{"prompt": ""}] * 20])
    rows = [ids("Question 0"), ids("Another question")]
    with pytest.raises(FatalError, match=r"(?s)20 of 30 rows are bad.*--within-limits imports without it"):
        take(large, rows)
    assert take(large, rows, within_limits=True).taken == 1


def test_a_reply_is_not_matched_by_an_id_that_a_row_beyond_the_limit_has_too(large):
    large.prompts([{"id": f"q-{n % 49}", "prompt": question} for n, question in enumerate(questions(50))])
    rows = [{"id": name, "content": REPLY} for name in ("q-0", "q-1")]
    account = take(large, rows, retokenize=True, within_limits=True)
    assert account.taken == 1 and "exactly one source row" in reasons(account)


def test_a_row_beyond_the_limit_is_matched_in_the_mode_that_it_asks_for(large):
    own = {"messages": conversation("Question 50"), "chat_template_kwargs": {"enable_thinking": False}}
    large.prompts([*({"messages": conversation(question)} for question in questions(50)), own])
    assert take(large, [own | {"content": "An old answer."}], retokenize=True, apply=True).taken == 1
    large.run()
    assert origins(large)["Question 50"] == "retokenized"


def test_a_trial_of_a_target_times_new_replies_and_leaves_the_imported_tokens_out(project, server, ids, monkeypatch):
    timed = []
    monkeypatch.setattr("tracemill.steps.publish.projection.likely_hours", lambda _, *tokens: timed.extend(tokens))
    rows = [ids(question) for question in questions(10)]
    project.prompts(questions(500)).set(sources=[{"path": "set.jsonl", "tokens": 2000}])
    tokens = take(project, rows, apply=True).tokens
    run_recipe(project.recipe, trial=4)
    projection = current_run(project.storage, Connections()).folder.read("projection.json", Projection)
    assert len(server.requests) == 4 and timed == pytest.approx([projection.tokens - tokens] * 2, abs=1)
