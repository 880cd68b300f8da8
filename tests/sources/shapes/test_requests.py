"""Calls to a model's API, as batch files and logs hold them: each is honoured, or rejected with its reason."""

import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.shapes.test_cases import CASES, outlines, said
from tests.support.project import cli
from tracemill.errors import FatalError
from tracemill.recipe import Source
from tracemill.sources.columns.account import Columns
from tracemill.sources.rows import BadRow, NotAPrompt, Unreadable, as_row
from tracemill.sources.shapes.detect import Shapes
from tracemill.sources.shapes.script import to_script

PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "Tide at a port", "parameters": PORT}
TOOLS = ({"type": "function", "function": TIDE},)
Q = said(("user", "Q"))
SHOTS = said(("user", "cat"), ("assistant", "cath"), ("user", "dog"))
PARTS = [{"parts": [{"text": "Q"}]}]
LOG = CASES / "sglang-1.0.1-requests.log"


def batch(**fields):
    return {"url": "/v1/chat/completions", "body": {"model": "m", "messages": Q, **fields}}


def lines_in(reason, key):
    return [yaml.safe_load(line) for line in re.findall(rf"`({key}: [^`]*)`", reason)]


def read(row, **options):
    source = Source(path="/p.jsonl", **options)
    return to_script(Shapes(source).read(as_row(1, row, check_depth=False).values), source)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("system-camel-case", [f"system:Answer in Welsh. user:Name a {what}." for what in ("moth", "fish")]),
        ("system-instructions", [f"system:Answer in Welsh. user:Name a {what}." for what in ("moth", "fish")]),
        ("request-as-text", ["user:Tide at Oban?", "user:Tide at Mull?"]),
        ("gemini-batch", ["user:Tide at Oban?", "user:Name a moth."]),
        (
            "request-few-shot",
            [f"user:cat assistant:cath user:fish assistant:pysgodyn user:{word}" for word in ("dog", "horse")],
        ),
        (
            "assistant-opens",
            [f"assistant:What is {sum_}? user:Forty-two?" for sum_ in ("seven times six", "five times nine")],
        ),
    ],
)
def test_what_shapes_the_prompt_is_in_it(case, name, expected):
    assert outlines(case(f"{name}.jsonl")) == expected


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("tools-elsewhere", {}, [TOOLS, TOOLS]),
        ("tools-beside-path", {}, [TOOLS]),
        ("tools-beside-path", {"prompt_column": "input"}, [TOOLS]),
        ("tools-beside-path", {"prompt_column": "input.messages"}, [TOOLS]),
        ("request-as-text", {}, [(), TOOLS]),
        ("gemini-batch", {}, [TOOLS, ()]),
    ],
)
def test_tools_are_found_wherever_they_stand(case, name, options, expected):
    assert [prompt.script.tools for prompt in case(f"{name}.jsonl", **options).prompts] == expected


def test_each_request_is_honoured_or_rejected_and_none_is_a_duplicate(rows):
    lines = [*(CASES / "request-fields.jsonl").open(), *(CASES / "request-prefill.jsonl").open()]
    found = rows(*map(json.loads, lines), *"abcdefg")
    assert found.texts[0] == "Pier\nThe pier was built by the harbour trust.\n\nWho built the pier?"
    assert [row["reason"].split("`")[1] for row in found.rejected] == [
        *["body.response_format"] * 2,
        *("body.previous_response_id", "url"),
        *["body.continue_final_message"] * 2,
    ]
    assert found.counts[0].duplicate == 0


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"system_instruction": {"parts": {"text": "S"}}, "contents": "Q"}},
        {"request": {"contents": {"parts": {"text": "Q"}}, "config": {"systemInstruction": "S"}}},
        {
            "recordId": "r",
            "modelInput": {"system": [{"text": "S"}, {"cachePoint": {"type": "default"}}], "messages": Q},
        },
        {"input": {"inputTokenCount": 3, "inputBodyJson": {"system": "S", "messages": Q}}},
        {"call_type": "acompletion", "messages": Q, "model_parameters": {"system": "S", "temperature": 0}},
        {"model": "m", "instructions": "S", "input": "Q"},
        {"body": {"instructions": "S", "input": "Q", "text": {"format": {"type": "text"}}, "tool_choice": "none"}},
        {"input": json.dumps({"messages": Q}), "system": "S"},
    ],
)
def test_each_providers_system_prompt(row):
    assert [(message.role, message.content) for message in read(row).opening] == [("system", "S"), ("user", "Q")]


def test_a_batch_that_is_one_object_gives_each_of_its_requests(select_file):
    listed = [{"custom_id": text, "params": {"messages": said(("user", text))}} for text in "ab"]
    assert select_file("batch.json", json.dumps({"requests": listed})).texts == ["a", "b"]


def test_a_requests_instructions_go_before_its_own_system_turn():
    row = {"body": {"instructions": "S", "input": said(("developer", "D"), ("user", "Q"))}}
    assert [message.content for message in read(row).opening] == ["S", "D", "Q"]


def test_geminis_type_names_become_json_schemas():
    schema = {"type": "OBJECT", "properties": {"port": {"type": "STRING"}}}
    row = {"contents": PARTS, "tools": {"function_declarations": [TIDE | {"parameters": schema}]}}
    assert read(row).tools == TOOLS


OBAN = {"port": "Oban"}
SPELLINGS = {
    "anthropic": said(
        ("user", "Q"),
        (
            "assistant",
            [
                {"type": "thinking", "thinking": "Hm", "signature": "x"},
                {"type": "redacted_thinking", "data": "x"},
                {"type": "tool_use", "id": "t", "name": "tide", "input": OBAN},
            ],
        ),
        ("user", [{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": '{"at": 6}'}]}]),
    ),
    "responses": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Q"}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
        {"type": "reasoning", "content": [], "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "id": "fc", "call_id": "t", "name": "tide", "arguments": json.dumps(OBAN)},
        {"type": "function_call_output", "call_id": "t", "output": '{"at": 6}'},
    ],
    "gemini": [
        *PARTS,
        {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"functionCall": {"name": "tide", "args": OBAN}}]},
        {"parts": [{"function_response": {"name": "tide", "response": {"at": 6}}}]},
    ],
    "bedrock": said(
        ("user", [{"text": "Q"}, {"cachePoint": {"type": "default"}}]),
        (
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": "Hm"}}},
                {"toolUse": {"toolUseId": "t", "name": "tide", "input": OBAN}},
            ],
        ),
        ("user", [{"toolResult": {"toolUseId": "t", "content": [{"json": {"at": 6}}]}}]),
    ),
}


@pytest.mark.parametrize("provider", SPELLINGS)
def test_thoughts_calls_and_results_read_alike_in_each_spelling(provider):
    asked, reply, result = read({"messages": SPELLINGS[provider]}, turns="last").opening
    assert (asked.content, reply.content, reply.reasoning_content) == ("Q", "", "Hm")
    assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [("tide", OBAN)]
    assert (result.role, result.content, result.tool_call_id) == ("tool", '{"at": 6}', reply.tool_calls[0].id)


def test_a_call_with_free_text_has_that_as_its_input():
    call = {"type": "custom_tool_call", "call_id": "t", "name": "patch", "input": "*** Begin"}
    result = {"type": "custom_tool_call_output", "call_id": "t", "output": "Done"}
    _, reply, result = read({"messages": [*Q, call, result]}, turns="last").opening
    assert (reply.tool_calls[0].arguments, result.content) == ('{"input": "*** Begin"}', "Done")


@pytest.mark.parametrize(
    ("row", "options", "context"),
    [
        ({"model": "m", "messages": SHOTS}, {}, True),
        ({"body": {"messages": SHOTS}}, {"prompt_column": "body.messages"}, True),
        ({"messages": [SHOTS[0], SHOTS[1] | {"weight": 0}, SHOTS[2], SHOTS[1]]}, {}, True),
        (batch(messages=SHOTS), {"turns": "all"}, False),
        ({"messages": SHOTS}, {}, False),
        ({"model": "m", "temperature": 1, "messages": [*SHOTS, SHOTS[1]]}, {}, False),
    ],
)
def test_a_request_asks_for_one_reply_and_a_stored_conversation_for_each(row, options, context):
    script = read(row, **options)
    assert (len(script.opening), len(script.follow_ups)) == ((3, 0) if context else (1, 1))


def test_the_model_sees_an_assistants_opening_turn_and_writes_the_later_ones(project, server):
    project.prompts(
        [{"messages": said(("assistant", "Ready?"), ("user", "Yes"), ("assistant", "Old"), ("user", "On"))}]
    )
    project.run()
    texts = [server.tokenizer.decode(row["input_ids"]) for row in project.rows()]
    assert len(server.requests) == 2 and texts and all("Ready?" in text and "Old" not in text for text in texts)


@pytest.mark.parametrize(
    ("row", "field"),
    [
        (batch(response_format={"type": "json_object"}), "body.response_format"),
        (batch(extra_body={"guided_regex": "a+"}), "body.extra_body.guided_regex"),
        (batch(tools=[TIDE], tool_choice="required"), "body.tool_choice"),
        (batch(web_search_options={}), "body.web_search_options"),
        (batch(documents=[{"url": "x"}]), "body.documents"),
        (batch(metadata={"audio_url": "data:audio/wav;base64,UklG"}), "body.metadata.audio_url"),
        (batch(messages=[*Q, SHOTS[1]], continue_final_message=True), "body.continue_final_message"),
        ({"body": {"input": "Q", "text": {"format": {"type": "json_schema"}}}}, "body.text.format"),
        ({"body": {"input": "Q", "conversation": "conv_1"}}, "body.conversation"),
        ({"body": {"input": "Q", "prompt": {"id": "pmpt_1"}}}, "body.prompt"),
        ({"request": {"contents": PARTS, "cachedContent": "c/1"}}, "request.cachedcontent"),
        ({"contents": PARTS, "generationConfig": {"responseSchema": PORT}}, "generationconfig.responseschema"),
        ({"messages": Q, "toolConfig": {"tools": [TIDE], "toolChoice": {"any": {}}}}, "toolconfig.toolchoice"),
        ({"url": "/v1/completions", "body": {"prompt": "Q"}}, "url"),
        ({"request": {"model": "gemini-embedding-2", "contents": PARTS}}, "request.model"),
        ({"call_type": "aembedding", "messages": Q}, "call_type"),
        ({"model": "text-embedding-3-small", "input": "Q"}, "model"),
    ],
)
def test_a_field_that_cant_be_honoured_rejects_the_row_until_it_is_waived(row, field):
    with pytest.raises(BadRow) as rejection:
        read(row)
    (line,) = lines_in(str(rejection.value), "ignore_columns")
    assert line == {"ignore_columns": [field]}
    assert read(row, **line).opening[-1].content == "Q"


@pytest.mark.parametrize(
    "row", [{"params": {"messages": [*Q, SHOTS[1]]}}, {"messages": [*Q, SHOTS[1] | {"prefix": True}]}]
)
def test_a_prefill_is_rejected_unless_the_recipe_has_the_turn_written_again(row):
    with pytest.raises(BadRow, match="prefill") as rejection:
        read(row)
    assert len(read(row, **lines_in(str(rejection.value), "turns")[0]).opening) == 1


@pytest.mark.parametrize(
    "tool", [{"type": "web_search"}, {"type": "web_search_20250305", "name": "web_search"}, {"googleSearch": {}}]
)
def test_a_providers_own_tool_is_rejected(tool):
    with pytest.raises(BadRow, match="provider's own tool"):
        read(batch(tools=[tool]))


def bedrock(model, **body):
    return {"modelId": model, "input": {"inputBodyJson": body}}


def litellm(text, call_type="acompletion"):
    return {"call_type": call_type, "messages": said(("user", text))}


@pytest.mark.parametrize(
    "row",
    [
        bedrock("amazon.titan-text-express-v1", inputText="User: cat\n\nBot: cath\n\nUser: dog\n\nBot: "),
        bedrock("anthropic.claude-v2", prompt="\n\nHuman: cat\n\nAssistant: cath\n\nHuman: dog\n\nAssistant:"),
        {"call_type": "acompletion", "messages": "{}", "proxy_server_request": json.dumps({"messages": SHOTS})},
    ],
)
def test_the_turns_of_older_bedrock_calls_and_of_litellms_spend_log_are_read(row):
    assert [(m.role, m.content) for m in read(row).opening] == [(m["role"], m["content"]) for m in SHOTS]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (bedrock("amazon.titan-embed-text-v2:0", inputText="Q"), "`modelid` .* asks for no reply"),
        (bedrock("stability.sd3-large-v1:0", prompt="Q"), "`modelid` .* asks for no reply"),
        ({"modelInput": {"inputText": "Q", "embeddingTypes": ["float"]}}, "call for embeddings"),
        (litellm("Once upon", "atext_completion"), "a text to be continued"),
        (litellm("redacted-by-litellm"), "has redacted"),
        (litellm("A long... (litellm_truncated skipped 900 chars. More) ...text"), "cut the middle"),
    ],
)
def test_a_logged_call_without_a_whole_question_is_rejected(row, reason):
    with pytest.raises(BadRow, match=reason):
        read(row)


def test_litellms_notes_on_a_repeated_call_are_no_part_of_its_prompt(rows):
    found = rows(*(litellm("Q") | {"hidden_params": {"date": f"Thursday the {day}th of May"}} for day in range(4, 9)))
    assert (found.texts, found.counts[0].duplicate) == (["Q"], 4)


def test_a_deferred_tool_is_not_shown():
    tools = [TIDE, {"name": "later", "input_schema": PORT, "defer_loading": True}]
    assert read({"params": {"messages": Q, "tools": tools}}).tools == TOOLS


def test_a_data_sets_columns_are_not_taken_for_a_requests_fields(rows):
    labels = {"model": "m", "temperature": 30, "format": "json", "reasoning_effort": "none", "regex": "a+"}
    found = rows({"prompt": "Q", **labels}, {"messages": SHOTS[:2], **labels})
    assert found.texts == ["Q", "cat"] and not found.staged[0].reading.warnings


def test_a_benchmarks_requests_are_excluded_whatever_they_ask_for(project, rows):
    project.prompts([batch(response_format={"type": "json_object"})], "bench.jsonl")
    project.set(exclude=[{"path": "bench.jsonl"}])
    assert rows("Q", "Other").texts == ["Other"]


def test_check_and_the_manifest_account_for_a_requests_fields_and_tell_whose_sampling_counts(project, server):
    project.prompts([batch(temperature=0.123, max_tokens=1, response_format={"type": "json_object"}, mood="calm")])
    project.set(sources=[{"path": "set.jsonl", "ignore_columns": ["body.response_format"]}])
    account = (
        "in the prompt: body.messages; as labels: url, body.model, body.temperature, body.max_tokens; "
        "ignored: body.response_format; unused: body.mood"
    )
    note = (
        "the requests' own settings give way to the recipe's `sampling`: `body.temperature` (1), `body.max_tokens` (1)."
    )
    output = " ".join(cli("check", project.path).split())
    assert account in output and note in output
    project.run()
    reading = project.manifest.sources[0].reading
    assert (reading.account, reading.warnings) == (account, [note])


def test_a_template_over_a_requests_columns_is_the_whole_prompt():
    script = read({"model": "m", "instructions": "S", "input": "Q"}, template="{{ instructions }} {{ input }}")
    assert [message.content for message in script.opening] == ["S Q"]


def test_each_request_in_sglangs_log_is_read_once(case):
    found = case(LOG.name)
    assert outlines(found)[:6] == [
        "system:Answer in Welsh. user:Name a moth.",
        "user:cat assistant:cath user:dog",
        "user:Tide at Oban?",
        "user:Name a wader.",
        "user:Name a fern.",  # sent to /generate
        "system:Be kind. user:Name a crab.",  # and to /v1/messages
    ]
    assert found.staged[0].arguments == {'{"enable_thinking": false}': 1}
    assert len(found.prompts) == 7 and found.prompts[2].script.tools == TOOLS and found.counts[0].duplicate == 0
    reasons = ["to be continued", "prefill", "obj.response_format", "to be continued"]
    assert all(part in row["reason"] for part, row in zip(reasons, found.rejected, strict=True))


def logged(event, words):
    return next(line for line in LOG.read_text().splitlines() if f'"{event}"' in line and words in line)


def test_a_logged_text_counts_only_if_the_template_gives_it_again(select_file):
    lines = [logged("request.finished", words) for words in ("Name a moth", "cath", "The tide went")]
    found = select_file("host_0.log", "\n".join(lines))
    assert found.texts == ["Name a moth.", "dog"] and len(found.prompts[1].script.opening) == 4
    assert "prefill" in found.rejected[0]["reason"]


def test_a_logged_text_has_the_mode_that_gives_it_again(select_file):
    line = json.loads(logged("request.finished", "Name a wader").partition("] ")[2])
    line["obj"]["text"] += "<think>\n\n</think>\n\n"
    (prompt,) = select_file("host_0.log", json.dumps(line)).prompts
    assert prompt.script.arguments == '{"enable_thinking": false}'


def test_a_text_that_the_log_has_cut_is_rejected(rows):
    line = json.loads(logged("request.received.openai", "Count the waves").partition("] ")[2])
    (turn,) = line["obj"]["messages"]
    turn["content"] = f"{turn['content'][:1024]}...{turn['content'][-1024:]}"
    assert "--log-requests-level 3" in rows(line, "Other").rejected[0]["reason"]


def test_a_log_without_prompts_is_refused(rows):
    with pytest.raises(FatalError, match=r"without the prompts.*--log-requests-level 3"):
        rows({"event": "request.finished", "rid": "a", "obj": {"rid": "a", "stream": False}})


KEYS = st.sampled_from(
    [
        *("messages", "contents", "input", "prompt", "role", "content", "parts", "text", "type", "name", "model"),
        *("tools", "functionDeclarations", "toolSpec", "inputSchema", "parameters", "toolConfig", "tool_choice"),
        *("functionCall", "functionResponse", "toolResult", "reasoningContent", "guardContent", "documents", "data"),
        *("system", "instructions", "response_format", "chat_template_kwargs", "thinking", "metadata", "weight"),
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, "", "A", "user", "assistant", "{", "reasoning", "tool_use"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
OBJECTS = st.dictionaries(KEYS, VALUES, max_size=3)


@settings(max_examples=300)
@given(OBJECTS, st.lists(OBJECTS, max_size=2), st.sampled_from(["user", "assistant"]), st.booleans())
def test_any_request_gives_a_reason_or_a_prompt_with_each_field_accounted_for(fields, parts, role, wrapped):
    body = fields | {"messages": [{"role": role, "content": parts or "A"}, *Q]}
    values, source = as_row(1, {"body": body} if wrapped else body, check_depth=False).values, Source(path="/p.jsonl")
    columns = Columns(source)
    columns.see(values)
    try:
        found = Shapes(source).read(values)
        assert to_script(found, source).said[-1].content.endswith("Q")
        columns.weigh(found, 0, "row 1")
        columns.require_accounted()
    except (BadRow, NotAPrompt, Unreadable, FatalError) as refusal:
        assert str(refusal)
        return
    listed = " ".join(columns.uses)
    assert all(name.lower() in listed for name, value in body.items() if isinstance(value, str) and value)
