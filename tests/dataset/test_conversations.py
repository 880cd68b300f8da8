"""Several turns, and tools."""

import json

import msgspec
import pytest
from aiohttp import web
from tenacity import wait_none

from tests.support import scripted
from tests.support.project import cli, last_user_turn, not_in_ci
from tracemill.client.backends.faults import patiently
from tracemill.dataset import journal, prune
from tracemill.dataset.journal.files import encode_segment
from tracemill.recipe.connections import Connections
from tracemill.steps.generate import generate
from tracemill.steps.pipeline import conclude
from tracemill.steps.serve import start_server

LENIENT = {"max_quarantined": 0.9}
WEATHER, CLOCK = (
    {
        "type": "function",
        "function": {"name": name, "description": name, "parameters": {"type": "object", "properties": {}}},
    }
    for name in ("weather", "clock")
)


def chat(*turns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": text} for n, text in enumerate(turns)]}


THREE = chat("First", "Source one", "Second", "Source two", "Third", "Source three")


def tool_chat(*names):
    calls = [{"id": f"c{n}", "function": {"name": name, "arguments": "{}"}} for n, name in enumerate(names)]
    results = [
        {"role": "tool", "tool_call_id": f"c{n}", "content": f"result of {name}"} for n, name in enumerate(names)
    ]
    said = [{"role": "user", "content": "Ask"}, {"role": "assistant", "content": None, "tool_calls": calls}]
    return {"messages": [*said, *results[::-1], {"role": "assistant", "content": "Source"}], "tools": [WEATHER, CLOCK]}


def qwen_calls(*names):
    return "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {{"x": 1}}}}\n</tool_call>' for name in names)


def first_turn(reply):
    return lambda text: reply if "Ask" in text and "result of" not in text else None


def by_turn(project, kind="data/"):
    return sorted(project.rows(kind), key=lambda row: row["turn"])


def supervised(row):
    return [id_ for id_, on in zip(row["input_ids"], row["loss_mask"], strict=True) if on]


def test_each_turn_is_its_own_row_where_the_template_drops_earlier_reasoning(project, server):
    project.prompts([THREE]).run()
    rows = by_turn(project)
    assert [row["input_ids"] for row in rows] == [entry["prompt"] + entry["output"] for entry in server.ledger]
    assert [supervised(row) for row in rows] == [entry["output"] for entry in server.ledger]
    assert len({row["conversation_id"] for row in rows}) == 1 and len({row["id"] for row in rows}) == 3
    last_prompt = server.requests[2]["text"]
    assert rows[0]["content"] in last_prompt and rows[0]["reasoning"] not in last_prompt and "Source" not in last_prompt


def test_turns_merge_where_each_prompt_extends_the_row_before(project_for):
    project, server = project_for("plain", thinks=False)
    project.prompts([THREE]).run()
    (row,) = project.rows()
    assert row["turn"] == 2 and row["input_ids"] == server.ledger[2]["prompt"] + server.ledger[2]["output"]
    assert supervised(row) == [id_ for entry in server.ledger for id_ in entry["output"]]


def test_the_same_text_in_other_ids_does_not_merge(project_for):
    project, server = project_for("plain", thinks=False)
    compose = server._compose
    letters = [id_ for letter in "The answer" for id_ in server.tokenizer.encode(letter)]
    server._compose = lambda text, directives: letters + compose(text, directives)[-1:]
    project.prompts([THREE]).run()
    assert [supervised(row)[:-1] for row in project.rows()] == [letters] * 3


def test_first_and_last(project, server):
    project.prompts([THREE]).set(sources=[{"path": "set.jsonl", "turns": "first"}]).run()
    assert [m["content"] for m in project.rows()[0]["messages"][:-1]] == ["First"]
    project.set(sources=[{"path": "set.jsonl", "turns": "last"}]).run()
    (row,) = project.rows()
    assert [m["content"] for m in row["messages"][:-1]] == ["First", "Source one", "Second", "Source two", "Third"]
    assert supervised(row) == server.ledger[1]["output"]
    project.set(sources=[{"path": "set.jsonl"}]).run()
    assert len(server.ledger) == 4  # the first turn is paid for already


def test_a_failed_turn_ends_its_conversation_and_keeps_the_earlier_ones(project, server):
    server.b.respond = lambda text: "<think>A</think>B</think>" if text.count("<|im_start|>user") == 2 else None
    project.prompts([THREE]).set(validate=LENIENT).run()
    assert [row["turn"] for row in project.rows()] == [0] and project.reasons() == {"Second": ["stray_marker"]}
    project.set(validate={"checks": {"stray_marker": "keep"}}).run()
    assert [row["turn"] for row in by_turn(project)] == [0, 1, 2] and len(server.ledger) == 3


def test_resume_goes_on_from_the_last_stored_turn(project, server):
    server.b.gate_file = str(project.path)
    with pytest.raises(Exception, match="401"):
        project.prompts([chat("First", "", "Second", "", "[denied]")]).run()
    server.b.gate_file = None
    project.run()
    assert len(server.ledger) == len(project.rows()) == 3


def test_conversations_that_begin_alike_share_that_reply(project, server):
    project.prompts([chat("Hi", "", f"Next {n}") for n in range(6)]).set(generate={"chunk_size": 2}).run()
    assert len(server.ledger) == len(project.rows()) == 7 and project.manifest.statistics.shared_turns == 5


def test_a_conversation_that_outgrows_max_total_tokens_ends_without_needing_a_server_again(project, server):
    project.prompts([chat("First", "", "word " * 70)]).set(sampling={"max_total_tokens": 300}).run()
    assert len(project.rows()) == 1 and project.manifest.statistics.endings == {"too_long": 1}
    server.stop()
    assert project.run().kind == "unchanged"


def test_parallel_calls_get_the_sources_results_by_name(project, server):
    server.b.respond = first_turn(f"<think>\nHm\n</think>\n\n{qwen_calls('clock', 'weather')}")
    project.prompts([tool_chat("weather", "clock")]).run()
    assert '<tools>\n{"type": "function", "function": {"name": "weather"' in server.requests[0]["text"]
    (row,) = project.rows()  # Qwen3 keeps the reasoning inside a tool loop, so the turns merge
    _, calling, *results, answer = row["messages"]
    assert [(call["id"], call["function"]["name"]) for call in calling["tool_calls"]] == [
        (result["tool_call_id"], result["content"].removeprefix("result of ")) for result in results
    ]
    assert calling["tool_calls"][0]["function"] == {"name": "clock", "arguments": '{"x": 1}'}
    assert answer["content"].startswith("The answer") and json.loads(row["tools"]) == [WEATHER, CLOCK]
    assert supervised(row) == server.ledger[0]["output"] + server.ledger[1]["output"]


@pytest.mark.parametrize("reply", [qwen_calls("clock"), qwen_calls("weather", "weather"), "No need."])
def test_other_calls_than_the_sources_end_the_conversation_and_are_counted(project, server, reply):
    server.b.respond = first_turn(f"<think>Hm</think>{reply}")
    project.prompts([tool_chat("weather")]).run()
    assert len(project.rows()) == 1 and project.manifest.statistics.endings == {"tool_mismatch": 1}


@pytest.mark.parametrize(
    ("reply", "reasons"),
    [
        (f"<think>Hm</think>{qwen_calls('erase')}", ["tool_call_invalid"]),
        (f"<think>Hm</think>{qwen_calls('weather', 'erase')}", ["tool_call_invalid"]),
        ("<think>Hm</think><tool_call>\n{oops\n</tool_call>", ["tool_call_invalid"]),
        (f"<think>Hm{qwen_calls('erase')}", ["reasoning_unclosed", "tool_call_invalid"]),
        (f"<think>Hm{qwen_calls('weather')}", None),  # a valid call closes Qwen's thought
    ],
)
def test_invalid_calls(project, server, reply, reasons):
    server.b.respond = first_turn(reply)
    project.prompts([tool_chat("weather"), "Plain"]).set(validate=LENIENT).run()
    assert project.reasons().get("Ask") == reasons


def test_a_backend_without_a_parser_cannot_vouch_for_a_call(project_for):
    project, _ = project_for("qwen3", flavor="vllm", respond=first_turn(f"<think>Hm</think>{qwen_calls('weather')}"))
    project.prompts([tool_chat("weather"), "Plain"]).set(validate=LENIENT).run()
    assert project.reasons() == {"Ask": ["tool_call_invalid"]}


def test_kimi_gets_its_own_tool_declaration_and_call_ids(project_for):
    call = '<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"x":1}<|tool_call_end|>'
    reply = f"Hm</think><|tool_calls_section_begin|>{call}<|tool_calls_section_end|>"
    project, server = project_for("kimi-k2.5", respond=first_turn(reply))
    project.prompts([tool_chat("weather")]).run()
    assert "type weather = " in server.requests[0]["text"]
    assert "## Return of functions.weather:0\nresult of weather" in server.requests[1]["text"]
    assert [row["turn"] for row in project.rows()] == [1]


def test_gpt_oss_keeps_its_thought_through_a_tool_call(project_for):
    call = '<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"x": 1}<|call|>'
    project, server = project_for("gpt-oss", respond=first_turn(f"<|channel|>analysis<|message|>Hmm<|end|>{call}"))
    project.prompts([tool_chat("weather")]).run()
    assert [by_turn(project)[0][column] for column in ("reasoning", "content")] == ["Hmm", ""]
    assert (
        '<|message|>Hmm<|end|><|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{"x": 1}'
        in server.requests[1]["text"]
    )


@pytest.mark.parametrize("name", ["qwen3.5", "glm-4.5", "glm-4.7", "gpt-oss", "deepseek-v3.1", "kimi-k2.5"])
def test_a_sources_calls_render_as_history_in_each_familys_form(project_for, name):
    project, server = project_for(name)
    row = tool_chat("weather")
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Oslo"}'
    row["messages"] += [{"role": "user", "content": "Thanks"}]
    del row["tools"]
    project.prompts([row]).set(sources=[{"path": "set.jsonl", "turns": "last"}]).run()
    assert last_user_turn(project.rows()[0]) == "Thanks"
    prompt = server.requests[0]["text"]
    assert "Oslo" in prompt and "result of weather" in prompt and '\\"' not in prompt


def test_what_a_template_would_drop_or_refuse_is_rejected_before_any_gpu_time(project_for):
    project, _ = project_for("deepseek-r1-distill")
    project.prompts([tool_chat("weather"), "One", "Two"]).run()
    assert "would silently drop" in project.rows("rejected/")[0]["reason"]
    project, _ = project_for("qwen3.5")
    late = {"messages": [{"role": "user", "content": "Hi"}, {"role": "system", "content": "Late"}]}
    project.prompts([late, "One", "Two"]).run()
    assert "the chat template refused it" in project.rows("rejected/")[0]["reason"]


def test_a_single_turn_and_a_conversation_may_begin_alike(project, server):
    project.prompts(["Hi", chat("Hi", "", "More")]).run()
    rows = project.rows()
    (single,) = (row for row in rows if row["turn"] == 0)
    (later,) = (row for row in rows if row["turn"] == 1)
    assert len(server.ledger) == 2 and project.manifest.statistics.shared_turns == 1
    assert [message["content"] for message in later["messages"][:3]] == ["Hi", single["content"], "More"]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(patiently.retry, "wait", wait_none())


def with_the_parser_away(project, server):
    """It passes preflight first."""
    run = project.planned()
    start_server(run)
    server.b.fails = "/parse_function_call"
    generate(run, 0)
    conclude(run)
    server.b.fails = None


@pytest.mark.parametrize("sampling", [{}, not_in_ci({"presence_penalty": 0.5})])
def test_a_reply_whose_parser_stays_away_is_kept_and_parsed_by_the_next_run(project, server, impatient, sampling):
    server.b.respond = first_turn(f"<think>Hm</think>{qwen_calls('weather')}")
    project.prompts([tool_chat("weather"), "Plain"]).set(validate=LENIENT | {"resamples": 2}, sampling=sampling)
    for _ in range(2):
        with_the_parser_away(project, server)
        assert project.reasons() == {"Ask": ["request_failed"]} and len(server.requests) == 2
    assert "tool parser kept failing" in project.rows("quarantine/")[0]["error"]
    project.run()
    assert not project.reasons() and project.manifest.statistics.endings == {"complete": 2}
    assert ["result of weather" in request["text"] for request in server.requests[2:]] == [True]  # the next turn


@pytest.mark.parametrize("then", ["nothing", "a run of other prompts"])
def test_prune_spares_a_reply_that_waits_for_its_parser(project, server, impatient, monkeypatch, then):
    monkeypatch.setattr(prune, "QUIET_SECONDS", 0)
    server.b.respond = first_turn(f"<think>Hm</think>{qwen_calls('weather')}")
    project.prompts([tool_chat("weather"), "Plain"]).set(validate=LENIENT)
    with_the_parser_away(project, server)
    spending = project.manifest.spending
    if then != "nothing":
        project.prompts(["Plain"]).run()
    prune.prune(project.recipe, Connections(), apply=True, generations=True)
    project.prompts([tool_chat("weather"), "Plain"]).run()
    assert ["result of weather" in request["text"] for request in server.requests[2:]] == [True]  # the next turn
    assert spending.published + spending.unfinished == sum(len(entry["output"]) for entry in server.ledger[:2])


def test_a_call_that_a_sound_parser_fails_on_in_two_runs_is_invalid(project, server, impatient, monkeypatch):
    def parse(text, tools):
        if tools:
            raise web.HTTPInternalServerError
        return {"calls": []}

    monkeypatch.setattr(scripted, "parse_calls", parse)
    server.b.respond = first_turn(f"<think>Hm</think>{qwen_calls('weather')}")
    project.prompts([tool_chat("weather"), "Plain"]).set(validate=LENIENT)
    for reason in ("request_failed", "tool_call_invalid"):
        project.run()
        assert project.reasons() == {"Ask": [reason]} and len(server.requests) == 2
    server.stop()
    assert project.run().kind == "unchanged"


def test_a_call_that_an_earlier_release_quarantined_for_its_parsers_fault_is_parsed_now(project, server):
    server.b.respond = first_turn(f"<think>Hm</think>{qwen_calls('weather')}")
    run = project.prompts([tool_chat("weather") | {"messages": [{"role": "user", "content": "Ask"}]}]).planned()
    start_server(run)
    generate(run, 0)
    (file,) = journal.compact(run.storage)
    (trace,) = journal.read_traces(run.storage, file).values()
    record = msgspec.structs.replace(trace.generation, calls=(), faults=("tool_call_invalid",))
    as_it_was_stored = msgspec.structs.replace(trace, generation=record, parsed=None)
    run.storage.put(f"{journal.folder(run.id, 0)}/old/0.seg", encode_segment([as_it_was_stored]))
    run.storage.delete([file])
    project.run()
    assert project.rows()[0]["messages"][-1]["tool_calls"] and len(server.requests) == 1
    server.stop()
    assert project.run().kind == "unchanged"


def roles(*turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


LATE_SYSTEM = roles(("user", "First"), ("assistant", "?"), ("system", "Late"), ("user", "Second"))


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5", "smollm3"])
def test_two_system_turns_at_the_start_are_joined_where_the_template_takes_one(project_for, name):
    project, server = project_for(name)
    project.prompts([roles(("system", "Be brief."), ("system", "Be kind."), ("user", "Hi"))]).run()
    assert "Be brief.\n\nBe kind." in server.requests[0]["text"]


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5", "smollm3"])
def test_a_late_system_turn_that_the_template_cannot_show_ends_the_conversation(project_for, caplog, name):
    project, server = project_for(name)
    project.prompts([LATE_SYSTEM]).planned()
    assert "1 conversation will end before the last turn" in caplog.text
    project.run()
    assert [last_user_turn(row) for row in project.rows()] == ["First"] and not project.rows("quarantine/")
    assert project.manifest.statistics.endings == {"unrenderable": 1} and len(server.requests) == 1
    server.stop()
    assert project.run().kind == "unchanged"


def test_a_late_system_turn_in_the_history_rejects_its_row(project_for):
    project, _ = project_for("gpt-oss")
    project.prompts([LATE_SYSTEM, "One", "Two"]).set(sources=[{"path": "set.jsonl", "turns": "last"}]).run()
    assert "a system turn after the first turn" in project.rows("rejected/")[0]["reason"]


def test_a_late_system_turn_stays_where_the_template_shows_it(project, server):
    project.prompts([LATE_SYSTEM]).run()
    assert "<|im_start|>system\nLate" in server.requests[1]["text"]


def test_text_beside_a_call_that_the_template_has_no_place_for_ends_the_conversation(project_for, caplog):
    start = "<|end|><|start|>assistant<|channel|>commentary"
    reply = (
        f"<|channel|>analysis<|message|>Hm{start}<|message|>I look.{start} to=functions.weather<|message|>{{}}<|call|>"
    )
    project, _ = project_for("gpt-oss", respond=first_turn(reply))
    project.prompts([tool_chat("weather")]).run()
    assert project.manifest.statistics.endings == {"unrenderable": 1} and "ends early" in caplog.text


def test_what_the_servers_own_rendering_drops_is_never_generated_from(project_for):
    project, server = project_for("deepseek-v3.2")  # this stand-in for its renderer has no place for tools
    project.prompts([tool_chat("weather"), "One"]).set(validate=LENIENT).run()
    assert "the server's rendering drops" in project.rows("quarantine/")[0]["error"] and len(server.requests) == 1


@pytest.mark.slow
def test_tools_without_a_parser_are_pointed_out_before_any_server(project_for):
    project, _ = project_for("plain", thinks=False)
    assert "tool parser" not in cli("check", project.path)
    assert "started with --tool-call-parser" in cli("check", project.prompts([tool_chat("weather")]).path)
    project.run()
    assert (
        not project.manifest.servers[0].parses_calls and project.manifest.servers[0].preflight[-2].status == "warning"
    )
    project.launch().prompts([tool_chat("clock")])
    assert "server.launch.args.tool_call_parser" in cli("check", project.path)
    assert "no tool parser" not in cli("check", project.launch(args={"tool_call_parser": "qwen"}).path)


def test_a_parser_that_a_recipe_chose_before_its_family_had_one_still_stands(project_for):
    project, _ = project_for("smollm3")
    assert "--tool-call-parser qwen" in cli("check", project.launch(args={"tool_call_parser": "qwen"}).path)


@pytest.mark.parametrize("late_turns", [1, 2])
def test_an_earlier_reply_that_arrives_late_does_not_undo_a_finished_conversation(project, server, late_turns):
    first = project.prompts([chat("One", "", "Two", "", "Three")]).planned()
    generate(first, 0)
    (file,) = journal.compact(first.storage)
    spooled = sorted(journal.read_traces(first.storage, file).values(), key=lambda trace: trace.generation.created)
    first.storage.delete([file])
    second = project.planned()
    generate(second, 0)
    second.storage.put(f"{journal.folder(first.id, 0)}/spool/000000.seg", encode_segment(spooled[:late_turns]))
    conclude(second)
    assert project.manifest.statistics.endings == {"complete": 1}
    assert project.run().kind == "unchanged" and len(server.ledger) == 6
