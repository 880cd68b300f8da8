import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.project import cli
from tracemill.sources.audit import audit

SOUND = {"reasoning": "Hm", "content": "A"}


def write(folder, *rows):
    (folder / "data.jsonl").write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in rows))
    return folder / "data.jsonl"


def said(text, **more):
    return {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": text, **more}]}


@pytest.mark.parametrize(
    ("row", "found"),
    [
        ({"reasoning_content": "Hm", "content": "The tag </think> ends it"}, set()),
        (said("<think>Hm</think>A"), set()),
        ({"conversations": []}, {"no_reply"}),
        (said("A", reasoning_content="Hm"), set()),
        (said("A") | {"reasoning": "Hm"}, set()),
        ({"reasoning": "Hm", "content": None, "tool_calls": [{}]}, set()),
        ({"reasoning": None, "content": "Hm</think>A"}, {"unsplit", "opener_missing"}),
        ({"reasoning_content": "", "content": "<think>Hm</think>A"}, {"unsplit"}),
        (said("Hm</think>A"), {"unsplit", "opener_missing"}),
        ({"reasoning": "", "content": "A"}, {"reasoning_lost"}),
        (said("<think>\n\n</think>A"), {"reasoning_lost"}),
        (said("<think>Hm"), {"truncated"}),
        ({"reasoning": "Hm", "content": ""}, {"truncated"}),
        ({"response": {"body": {"choices": [{"message": SOUND, "finish_reason": "length"}]}}}, {"truncated"}),
        ({"content": None, "error": "timeout"}, {"no_reply"}),
        (SOUND | {"id": "1"}, {"duplicate_id"}),
        ('{"id": 2, "cont', {"unreadable"}),
        ({"prompt_ids": [1], "output_ids": [2]}, set()),
        ({"prompt_ids": [1], "output_ids": []}, {"no_reply"}),
        ({"input_ids": [1, 2], "loss_mask": [0, 1], "metadata": {"finish_reason": "length"}}, {"truncated"}),
        ({"input_ids": [1, 2], "loss_mask": [0]}, {"unreadable"}),
        ({"input_ids": [1, 2], "loss_mask": [0, 1], "content": "A"}, {"reasoning_lost"}),
    ],
)
def test_each_finding(tmp_path, row, found):
    result = audit(write(tmp_path, SOUND | {"id": 1}, row))
    assert result.first == dict.fromkeys(found, 2) and result.sound == 2 - bool(found)


def test_the_command_names_the_likely_cause_and_exits_with_1(tmp_path):
    assert "2 of 2 rows are sound" in cli("audit", write(tmp_path, SOUND, SOUND))
    output = cli("audit", write(tmp_path, SOUND, *[{"reasoning": "", "content": "Hm</think>A"}] * 3), status=1)
    assert "3 unsplit (75.0%, first in row 2)" in output and "--reasoning-parser" in output
    assert "holds no replies" in cli("audit", write(tmp_path, {"prompt": "Q"}), status=2)


NAMES = st.sampled_from(["content", "reasoning", "messages", "choices", "response", "role", "id", "metadata", "body"])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "assistant", "<think>", "</think>a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
)


@given(st.lists(st.dictionaries(NAMES, VALUES, max_size=4), max_size=4))
def test_any_rows_are_counted(tmp_path_factory, rows):
    """A stray row neither hides a finding after it nor changes what is found before it."""
    folder, cut = tmp_path_factory.mktemp("any"), {"reasoning": "Hm", "content": ""}
    before, after = audit(write(folder, SOUND, *rows)), audit(write(folder, SOUND, *rows, cut, SOUND))
    assert (after.rows, after.sound) == (len(rows) + 3, before.sound + 1)
    assert after.counts - before.counts == {"truncated": 1}
    assert after.first == {"truncated": len(rows) + 2} | before.first


def test_sglangs_log_has_a_row_for_each_reply_and_the_command_points_to_import():
    output = cli("audit", Path(__file__).parents[1] / "data/cases/sglang-1.0.1-requests.log", status=1)
    assert "1 of 10 rows are sound" in output and "9 truncated" in output and "`tracemill import" in output
