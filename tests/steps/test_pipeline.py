"""The main job against the scripted server: capture, resume, gates and publishing."""

import json
import shutil

import pytest

from tests.support.project import Project, last_user_turn, questions
from tracemill.dataset import journal
from tracemill.errors import FatalError
from tracemill.steps.finish import finish
from tracemill.steps.pipeline import conclude
from tracemill.steps.validate import validate


def test_published_ids_are_exactly_what_the_server_saw_and_produced(project, server):
    project.prompts(questions(25)).set(generate={"chunk_size": 10})
    assert project.run().kind == "published"
    project.assert_matches(server.ledger, 25)
    row = project.rows()[0]
    assert row["reasoning"].startswith("Let me think, take ") and row["content"].startswith("The answer is ")
    assert row["input_ids"][-1] == server.tokenizer.eos_token_id
    assert [m["role"] for m in row["messages"]] == ["user", "assistant"]
    assert row["messages"][1]["reasoning_content"] == row["reasoning"]
    thought = row["input_ids"][row["prompt_tokens"] :][: row["reasoning_tokens"]]
    assert server.tokenizer.decode(thought) == f"<think>\n{row['reasoning']}\n</think>"


def test_every_sampling_value_is_sent_and_each_request_has_its_own_seed(project, server):
    server.b.flags = {"enable_deterministic_inference": True}
    project.set(sampling={"top_p": 0.5, "max_new_tokens": 99, "samples": 2}).run()
    sent = [dict(request["sampling"]) for request in server.requests]
    assert len({sampling.pop("sampling_seed") for sampling in sent}) == 10
    stops = sorted(server.tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"]))
    neutral = {"min_p": 0, "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
    expected = {"temperature": 0.6, "top_p": 0.5, "top_k": 20, "max_new_tokens": 99, "stop_token_ids": stops}
    assert all(sampling.pop("stream_interval") <= 1024 for sampling in sent)
    assert sent == [expected | neutral] * 10
    assert sorted(row["sample"] for row in project.rows()) == [0] * 5 + [1] * 5


def test_a_second_run_needs_no_server_and_changes_nothing(project, server):
    first = project.run()
    server.stop()
    second = project.run()
    assert (second.kind, second.version) == ("unchanged", first.version)


def test_a_versions_digest_does_not_depend_on_how_many_rows_are_hashed_at_once(project, monkeypatch):
    first = project.prompts(questions(5)).run()
    monkeypatch.setattr("tracemill.steps.validate._DIGESTED_AT_ONCE", 2)
    second = project.run()
    assert (second.kind, second.version) == ("unchanged", first.version)


def test_only_new_prompts_are_generated_and_removed_ones_are_left_out(project, server):
    project.run()
    before = {last_user_turn(row): (row["id"], row["input_ids"]) for row in project.rows()}
    project.prompts(questions(5, start=2)[::-1]).run()
    after = {last_user_turn(row): (row["id"], row["input_ids"]) for row in project.rows()}
    assert len(server.requests) == 7
    assert sorted(after) == questions(5, start=2)
    assert all(after[prompt] == before[prompt] for prompt in questions(3, start=2))


@pytest.mark.parametrize(
    ("change", "again"),
    [
        ({"generate": {"chunk_size": 2, "concurrency": 3}}, False),
        ({"sampling": {"max_new_tokens": 999}}, False),
        ({"sampling": {"temperature": 0.6}}, False),  # the family's own value
        ({"validate": {"checks": {"stray_marker": "keep"}}, "output": {"shard_mb": 1}}, False),
        ({"sources": [{"path": "set.jsonl", "name": "renamed"}]}, False),
        ({"model": {"template_kwargs": {"anything": 1}}}, False),  # the template never reads it
        ({"sampling": {"temperature": 0.7}}, True),
        ({"sampling": {"seed": 1}}, True),
        ({"model": {"weights_id": "tuned"}}, True),
        ({"refresh": "all"}, True),
    ],
)
def test_only_what_determines_a_reply_is_in_its_key(project, server, change, again):
    project.run()
    project.set(**change).run()
    assert len(server.requests) == (10 if again else 5)


def test_a_template_argument_that_changes_the_prompt_asks_again(project, server):
    template = project.folder / "toned.jinja"
    template.write_text("{{ tone }}" + server.tokenizer.chat_template)
    for tone in ("Calm.", "Brisk.", "Calm."):
        project.set(model={"chat_template": str(template), "template_kwargs": {"tone": tone}}).run()
    assert [request["text"][:5] for request in server.requests] == ["Calm."] * 5 + ["Brisk"] * 5


def test_model_identity_is_content_not_path_or_time(project, server, tmp_path):
    project.run()
    copy = shutil.copytree(server.b.model, tmp_path / "elsewhere", copy_function=shutil.copy)
    (copy / "README.md").write_text("A new card")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps({"transformers_version": "9", **config}, indent=2))
    project.set(model={"path": str(copy)}, server={"served_model": server.b.model})
    assert project.run().kind == "unchanged"

    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    project.run()
    assert len(server.requests) == 10


def test_each_failure_is_quarantined_with_its_reason_and_the_counts_add_up(project):
    bad = ["[unclosed]", "[empty]", "[noanswer]", "[stray]", "[long]", "[loop]", "[refuse]"]
    project.prompts([*questions(30), *bad, "Question 1", "Question  2", {"title": "no prompt"}])
    project.set(sampling={"max_new_tokens": 200}).run()
    assert project.reasons() == {
        "[unclosed]": ["reasoning_unclosed"],
        "[empty]": ["reasoning_empty"],
        "[noanswer]": ["answer_empty"],
        "[stray]": ["stray_marker"],
        "[long]": ["truncated"],
        "[loop]": ["truncated", "repetition"],
        "[refuse]": ["request_failed"],
    }
    manifest = json.loads(project.storage.get(f"versions/{project.manifest.version}/manifest.json"))
    assert manifest["format_version"] == 1
    assert manifest["counts"] == {
        "read": 40,
        "selected": 37,
        "duplicate": 2,
        "filtered": 0,
        "rejected": 1,
        "published": 30,
        "quarantined": 7,
        "pending": 0,
        "low_score": 0,
    }
    assert [(row["source"], row["position"]) for row in project.rows("rejected/")] == [("set", 40)]


@pytest.mark.parametrize(("directive", "gate"), [("[unclosed]", "max_quarantined"), ("[long]", "max_truncated")])
def test_a_failed_gate_publishes_nothing_and_keeps_every_generation(project, server, directive, gate):
    project.prompts(questions(4) + questions(6, directive)).set(sampling={"max_new_tokens": 100})
    with pytest.raises(FatalError, match=rf"6 of 10 rows \(60%\).*validate\.{gate}"):
        project.run()
    assert not project.storage.list("versions") and not project.storage.exists("latest.json")
    server.stop()
    project.set(validate={gate: 0.6}).run()
    assert len(project.rows()) == 4


def test_policies_keep_and_fail(project, server):
    project.prompts([*questions(9), "[stray]"]).set(validate={"checks": {"stray_marker": "fail"}})
    with pytest.raises(FatalError, match="1 row fails the check stray_marker"):
        project.run()
    server.stop()
    project.set(validate={"checks": {"stray_marker": "keep"}}).run()
    assert len(project.rows()) == 10


def test_changed_markers_are_checked_again_from_the_stored_ids(project, server):
    project.prompts([*questions(9), "[unclosed]"]).run()
    server.stop()
    project.set(
        model={"reasoning": {"open": "<think>", "close": "take"}}, validate={"checks": {"stray_marker": "keep"}}
    )
    project.run()
    assert {row["reasoning"] for row in project.rows()} == {"Let me think, "}
    assert len(project.rows()) == 10


def test_a_higher_cap_continues_only_truncated_replies_from_their_stored_ids(project, server):
    project.prompts([*questions(4), "[long]"]).set(sampling={"max_new_tokens": 100}).run()
    (cut,) = project.rows("quarantine/")
    project.set(sampling={"max_new_tokens": 2000}).run()
    (request,) = server.requests[5:]
    assert request["prompt"] == cut["input_ids"] and request["sampling"]["max_new_tokens"] == 1900
    (whole,) = (row for row in project.rows() if row["id"] == cut["id"])
    assert whole["input_ids"] == cut["input_ids"] + server.ledger[-1]["output"]
    assert (whole["prompt_tokens"], whole["content"]) == (cut["prompt_tokens"], "Done.")


def test_generation_is_clamped_to_the_servers_context(project, server):
    server.b.context = 200
    project.prompts([*questions(8), "[long]", "word " * 300]).run()
    assert project.reasons() == {"[long]": ["truncated"], "word " * 300: ["request_failed"]}
    assert len(server.requests) == 9


def test_max_total_tokens_bounds_every_row_and_cuts_no_prompt(project):
    project.prompts([*questions(8), "[long]", "word " * 60])
    project.set(validate={"checks": {"truncated": "keep"}}).run()
    for fresh in (0, 1):  # replies that are stored already, then new ones
        project.set(sampling={"max_total_tokens": 300, "seed": fresh}).run()
        assert max(len(row["input_ids"]) for row in project.rows()) == 300
        assert [row["finish_reason"] for row in project.rows()].count("length") == 1
        assert "leave too little room" in project.rows("rejected/")[0]["reason"]


def test_the_same_job_on_s3(project, server, s3):
    project.prompts(questions(30)).set(output={"uri": s3.uri}, generate={"chunk_size": 10}).run()
    project.assert_matches(server.ledger, 30)
    assert project.run().kind == "unchanged"
    assert not any(key.endswith(".seg") for key in project.storage.list("work/journal"))


@pytest.mark.parametrize("change", ["discarded", "deleted"])
def test_validation_sees_what_happened_to_the_journal_after_a_plan_with_no_work(project, change):
    project.run()
    run = project.planned()
    if change == "discarded":
        journal.retire(run.storage, project.manifest.servers[0].id)
    else:
        run.storage.delete(journal.compact(run.storage))
    with pytest.raises(FatalError, match="5 selected prompts have no finished generation"):
        validate(run)


def test_an_outcome_from_before_a_clear_does_not_hide_a_failed_validation(project):
    project.run()
    run = project.planned()
    assert conclude(run).kind == "unchanged"
    journal.retire(run.storage, project.manifest.servers[0].id)
    for step in (validate, finish):
        with pytest.raises(FatalError, match="5 selected prompts have no finished generation"):
            step(run)


@pytest.mark.parametrize("flavor", ["sglang", "vllm"])
def test_a_reply_that_the_context_cut_goes_on_where_the_context_is_longer(project_for, flavor):
    project, server = project_for("qwen3", context=200, flavor=flavor)
    project.prompts([*questions(3), "Please [long]"]).run()
    (cut,) = project.rows("quarantine/")
    assert project.run().kind == "unchanged" and len(server.ledger) == 4
    server.b.context = 4096
    project.run()
    (whole,) = [row for row in project.rows() if row["id"] == cut["id"]]
    assert whole["input_ids"][:199] == cut["input_ids"] == server.ledger[4]["prompt"] and len(server.ledger) == 5


def test_a_longer_context_length_launches_once_for_the_cut_replies(tmp_path, model):
    project = Project(tmp_path, model("qwen3")).launch({"context": 200}).prompts([*questions(3), "Please [long]"])
    project.run()
    project.launch({"context": 300}, args={"context_length": 4096}).run()  # its KV cache holds less than was asked
    (cut,) = project.rows("quarantine/")
    assert len(cut["input_ids"]) == 299
    assert project.run().kind == "unchanged" and len(project.starts()) == 2
