"""Exchanges captured from real SGLang, its router and vLLM."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracemill.client.backends.base import decoded
from tracemill.client.backends.faults import Busy, Corrupt, Fault, Refused, error_for
from tracemill.client.backends.sglang import SglangStream, sglang_reply
from tracemill.client.backends.vllm import vllm_reply
from tracemill.errors import FatalError

VOCABULARY = 49152
PARIS = [504, 3575, 282, 4649, 314, 7042, 30, 2]


def capture(name):
    return json.loads((Path(__file__).parents[2] / f"data/captures/{name}.json").read_text())


def interpret(exchange):
    if exchange["status"] != 200:
        raise error_for(exchange["status"], json.dumps(exchange["response"]).encode(), "http://server")
    request = exchange["request"]
    if "prompt" in request:
        return vllm_reply(exchange["response"], request["prompt"], VOCABULARY)
    sent = request["input_ids"] if isinstance(request["input_ids"], list) else [0] * 700
    return sglang_reply(exchange["response"], sent, VOCABULARY)


@pytest.mark.parametrize(
    "name",
    [
        "1.0.1/generate_stop_eos",
        "0.5.23/generate_stop_eos",
        "router-0.3.2/generate",
        "vllm-0.32.0/completions_token_ids",
    ],
)
def test_every_backend_gives_the_same_ids_with_the_stop_token(name):
    reply = interpret(capture(name))
    assert (reply.output_ids.tolist(), reply.finish_reason) == (PARIS, "stop")


def test_a_length_stop():
    assert interpret(capture("1.0.1/generate_length")).finish_reason == "length"


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("1.0.1/generate_aborted", Fault, "aborted"),
        ("1.0.1/generate_after_early_abort", Fault, "Abort in waiting queue"),
        ("1.0.1/error_duplicate_rid", Fault, "Duplicate"),
        ("1.0.1/error_queue_full", Busy, "queue is full"),
        ("1.0.1/error_bad_top_p", Refused, "top_p must be"),
        ("1.0.1/error_unknown_sampling_key", Refused, "unknown field"),
        ("vllm-0.32.0/error_out_of_vocab", Refused, "out of vocabulary"),
        ("1.0.1/error_api_key_missing", FatalError, "API key"),
        ("1.0.1/generate_auto_truncate_prompt", FatalError, "506 prompt tokens where 700 were sent"),
    ],
)
def test_faults_are_told_apart(name, kind, text):
    with pytest.raises(kind, match=text) as caught:
        interpret(capture(name))
    assert type(caught.value) is kind


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("1.0.1/error_total_over_context", 2048),
        ("0.5.23/error_total_over_context", 2048),
        ("1.0.1/error_prompt_too_long", 2042),
        ("router-0.3.2/error_too_long", 506),
        ("vllm-0.32.0/error_over_context", 2048),
    ],
)
def test_a_refusal_tells_the_context(name, limit):
    with pytest.raises(Refused) as caught:
        interpret(capture(name))
    assert caught.value.context_limit(len(capture(name)["request"].get("input_ids", ""))) == limit


def test_ids_beyond_the_servers_own_count_are_a_fault():
    exchange = capture("1.0.1/generate_stop_eos")
    exchange["response"]["output_ids"] = exchange["request"]["input_ids"][-2:] + PARIS
    with pytest.raises(Corrupt, match="10 ids but counts 8"):
        interpret(exchange)


JUNK = st.recursive(
    st.none() | st.integers() | st.text(max_size=5), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)
)


@given(st.sampled_from(["output_ids", "meta_info", "finish_reason", "completion_tokens"]), JUNK)
def test_a_mangled_reply_is_a_fault_and_never_other_ids(field, junk):
    exchange = capture("1.0.1/generate_stop_eos")
    answer = exchange["response"]
    (answer if field in answer else answer["meta_info"])[field] = junk
    try:
        assert interpret(exchange).output_ids.tolist() == PARIS
    except Fault:
        assert answer != capture("1.0.1/generate_stop_eos")["response"]


def read(stream, event):
    return stream.read(decoded(event))


def pieces_of(exchange):
    stream = SglangStream(exchange["request"]["input_ids"], VOCABULARY)
    return [read(stream, event[5:].encode()) for event in exchange["events"] if "[DONE]" not in event]


@pytest.mark.parametrize(("name", "events"), [("sglang-1.0.1", 4), ("router-0.3.2", 10), ("smg-1.13.0", 10)])
def test_every_stream_gives_the_same_ids_and_logprobs(name, events):
    streams = capture(f"stream-{name}")
    pieces = pieces_of(streams["interval_4_logprobs"])
    assert [id_ for piece in pieces for id_ in piece.output_ids] == [2068, 1042, 260, 2028, 282, 216, 34, 284, 216, 35]
    assert [len(piece.logprobs) for piece in pieces] == [len(piece.output_ids) for piece in pieces]
    assert [piece.finish_reason for piece in pieces] == [None] * (events - 1) + ["length"]
    with pytest.raises(Refused) as refusal:
        pieces_of(streams["too_long"])
    assert refusal.value.context_limit(37) == 2048


def test_a_stream_that_was_aborted_is_a_fault():
    with pytest.raises(Fault, match="aborted"):
        pieces_of(capture("stream-sglang-1.0.1")["abort_mid_stream"])


def event(ids, total, finish=None):
    meta = {"finish_reason": finish, "completion_tokens": total, "prompt_tokens": 1}
    return json.dumps({"text": "", "output_ids": ids, "meta_info": meta}).encode()


@given(
    ids=st.lists(st.sampled_from([0, 1, 11, 4096]), min_size=1, max_size=12),
    cuts=st.sets(st.integers(1, 11)),
    deltas=st.booleans(),
    runs_ahead=st.integers(0, 1),
)
def test_any_cut_into_events_gives_the_same_reply(ids, cuts, deltas, runs_ahead):
    stream, ends = SglangStream([9], VOCABULARY), [*sorted(cut for cut in cuts if cut < len(ids)), len(ids)]
    got = []
    for start, end in pairwise([0, *ends]):
        sent = ids[start:end] if deltas else ids[: end + runs_ahead]
        finish = {"type": "length"} if end == len(ids) else None
        got += read(stream, event(sent, end, finish)).output_ids.tolist()
    assert got == ids


@pytest.mark.parametrize("last", [event([4, 5, 7, 8], 4), event([8], 5), event([4, 5, 6, VOCABULARY], 4)])
def test_a_stream_that_contradicts_itself_is_corrupt(last):
    stream = SglangStream([9], VOCABULARY)
    read(stream, event([4], 1))
    read(stream, event([4, 5, 6], 3))
    with pytest.raises(Corrupt):
        read(stream, last)


@pytest.mark.parametrize("id_", ["7.5", "7e0", '"7"', "null", "[7]", "-7", "-", " ", "07", "4294967303", "9" * 30])
@pytest.mark.parametrize("known", [0, 3])
def test_what_is_no_id_is_never_taken_for_one(id_, known):
    stream = SglangStream([9], VOCABULARY)
    for sent in range(1, known + 1):
        read(stream, event([4, 5, 6][:sent], sent))
    with pytest.raises(Fault):
        read(stream, event([4, 5, 6, "?", 8], 5).replace(b'"?"', id_.encode()))
