import json

from tests.support.project import ROOT
from tracemill.launch.agent.health import HangClock, sglang_load


def test_a_prefill_server_whose_requests_all_await_a_decode_slot_is_idle_and_not_stuck():
    capture = ROOT / "tests/data/captures/1.0.1/v1_loads_prefill_awaits_decode.json"
    answer = json.loads(capture.read_text())["response"]
    (rank,) = answer["loads"]
    assert rank["num_waiting_reqs"] == 3
    assert not HangClock(60).note_load(sglang_load(answer))  # so its health check decides
    rank["num_waiting_reqs"] += 1
    assert HangClock(60).note_load(sglang_load(answer))
