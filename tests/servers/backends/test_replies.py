"""Exchanges captured from real SGLang, its router and vLLM."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracemill.errors import FatalError
from tracemill.servers.backends.faults import Busy, Fault, Refused, error_for
from tracemill.servers.backends.sglang import sglang_reply
from tracemill.servers.backends.vllm import vllm_reply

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
    assert caught.value.context_limit() == limit


def test_leading_ids_are_removed_only_when_they_are_provably_the_prompts():
    exchange = capture("1.0.1/generate_stop_eos")
    exchange["response"]["output_ids"] = exchange["request"]["input_ids"][-5:] + PARIS
    assert interpret(exchange).output_ids.tolist() == PARIS
    exchange["response"]["output_ids"] = [7, 7, *PARIS]
    with pytest.raises(Fault, match="10 ids but counts 8"):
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
