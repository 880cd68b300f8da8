"""What tracemill relies on, asked of both real SGLang and the scripted server."""

import asyncio
import time
import uuid
from types import SimpleNamespace

import pytest

from tests.support.scripted import load_tokenizer
from tracemill.client.backends import connect
from tracemill.client.backends.base import Ask
from tracemill.client.backends.faults import Absent, Fault, Refused
from tracemill.errors import FatalError
from tracemill.launch.address import Address
from tracemill.model.tokenizer import AWKWARD_TEXTS

pytestmark = pytest.mark.xdist_group("sglang")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"max_new_tokens": 900, "ignore_eos": True}


@pytest.fixture(params=[pytest.param("real", marks=pytest.mark.slow), "scripted"])
def target(request, smol_folder, serve):
    if request.param == "real":
        real = request.getfixturevalue("sglang")
        url, key = real.url, real.key
    else:
        url, key = serve(smol_folder, thinks=False, context=2048, api_key="scripted-key").url, "scripted-key"
    tokenizer = load_tokenizer(str(smol_folder))
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)

    def ask(question, key=key):
        async def with_client():
            async with connect(Address(url, key)) as client:
                return await question(client)

        return asyncio.run(with_client())

    def generate(client, rid=None, **sampling):
        return client.generate(Ask(prompt, {"temperature": 0, **sampling}, rid or uuid.uuid4().hex, len(tokenizer)))

    return SimpleNamespace(ask=ask, generate=generate, tokenizer=tokenizer, prompt=prompt, key=key)


async def until_running(client, count):
    deadline = time.monotonic() + 120
    while (await client.load()).requests != count:
        assert time.monotonic() < deadline
        await asyncio.sleep(0.1)


def test_output_ids_end_in_the_stop_token(target):
    reply = target.ask(lambda client: target.generate(client, max_new_tokens=40))
    assert (reply.finish_reason, reply.output_ids[-1]) == ("stop", target.tokenizer.eos_token_id)


def test_a_length_stop_has_exactly_the_ids_asked_for(target):
    reply = target.ask(lambda client: target.generate(client, max_new_tokens=3))
    assert (reply.finish_reason, len(reply.output_ids)) == ("length", 3)


def test_asking_past_the_context_is_refused_with_the_limit(target):
    with pytest.raises(Refused) as caught:
        target.ask(lambda client: target.generate(client, max_new_tokens=4000))
    assert caught.value.context_limit(len(target.prompt)) == 2048


def test_it_describes_itself_without_the_key(target):
    info = target.ask(lambda client: client.describe())
    assert (info.backend, info.model_type, info.context, info.max_prompt) == ("sglang", "llama", 2048, 2042)
    assert info.flags["allow_auto_truncate"] is False and target.key not in repr(info)
    assert target.ask(lambda client: client.healthy())


def test_a_wrong_key_is_fatal(target):
    with pytest.raises(FatalError, match="401"):
        target.ask(lambda client: target.generate(client, max_new_tokens=1), key="wrong")


def test_tokenize_gives_the_ids_of_tokenizer_json(target):
    for text in AWKWARD_TEXTS:
        ours = target.tokenizer.encode(text, add_special_tokens=False)
        assert target.ask(lambda client, text=text: client.tokenize(text)) == ours
    assert target.ask(lambda client: client.render(QUESTION, [], {})) == target.prompt


def test_load_moves_while_generating_and_an_abort_is_a_fault(target):
    async def scenario(client):
        await until_running(client, 0)
        rid = uuid.uuid4().hex
        request = asyncio.create_task(target.generate(client, rid, **ENDLESS))
        await until_running(client, 1)
        with pytest.raises(Fault, match="Duplicate"):
            await target.generate(client, rid, max_new_tokens=1)
        before = await client.load()
        while (after := await client.load()).counters == before.counters:
            assert not request.done()
            await asyncio.sleep(0.1)
        assert before.started == after.started and after.slots
        await client.abort([rid])
        with pytest.raises(Fault, match="aborted"):
            await request

    target.ask(scenario)


def test_a_disconnect_frees_the_request(target):
    async def scenario(client):
        await until_running(client, 0)
        request = asyncio.create_task(target.generate(client, **ENDLESS))
        await until_running(client, 1)
        request.cancel()
        await until_running(client, 0)

    target.ask(scenario)


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        (
            "qwen",
            'Sure.\n<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>\n'
            '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
        ),
        (
            "kimi_k2",
            "Sure.<|tool_calls_section_begin|><|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>"
            '{"a": 1}<|tool_call_end|><|tool_calls_section_end|>',
        ),
        (
            "gpt-oss",
            "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.add <|constrain|>json<|message|>{"a": 1}<|call|>',
        ),
    ],
)
def test_the_tool_parser_returns_known_calls_and_drops_others(target, parser, text):
    tools = [{"type": "function", "function": {"name": "add", "description": "", "parameters": {"type": "object"}}}]
    rest, calls = target.ask(lambda client: client.parse_calls(text, tools, parser))
    assert calls == [("add", '{"a": 1}')]
    assert parser == "gpt-oss" or rest == "Sure."


def test_scoring_reproduces_a_replys_logprobs(target):
    async def scenario(client):
        sampling = {"temperature": 0.7, "max_new_tokens": 6}
        reply = await client.generate(Ask(target.prompt, sampling, uuid.uuid4().hex, 49152, logprobs=True))
        scored = await client.score(target.prompt, reply.output_ids.tolist(), uuid.uuid4().hex)
        assert scored == pytest.approx(reply.logprobs, abs=0.001)

    target.ask(scenario)


def test_an_unknown_endpoint_is_told_from_a_fault(target):
    with pytest.raises(Absent):
        target.ask(lambda client: client.http.call("/no_such_endpoint", None, 5))


def test_a_stream_gives_the_same_ids_in_pieces_of_the_interval(target):
    async def scenario(client):
        ask = Ask(target.prompt, {"temperature": 0, "max_new_tokens": 7}, uuid.uuid4().hex, 49152, logprobs=True)
        pieces = [piece async for piece in client.stream(ask, 4)]
        ids = [id_ for piece in pieces for id_ in piece.output_ids.tolist()]
        return pieces, await client.score(target.prompt, ids, uuid.uuid4().hex)

    pieces, scored = target.ask(scenario)
    assert [(len(piece.output_ids), piece.finish_reason) for piece in pieces] == [(1, None), (4, None), (2, "length")]
    assert [logprob for piece in pieces for logprob in piece.logprobs] == pytest.approx(scored, abs=0.01)
