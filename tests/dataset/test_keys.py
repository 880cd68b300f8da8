"""Generation keys as the first release made them. A key that changes makes its user pay for a reply again."""

import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from tests.support.project import Project
from tracemill.dataset.records import Asked, FollowUp, Prompt, Script
from tracemill.dataset.runs.results import Mendable
from tracemill.dataset.state import DATASET
from tracemill.model.messages import Message, ToolCall
from tracemill.steps.prepare import prepare

# Written by the first release. Never rewrite it.
GOLDEN = json.loads((Path(__file__).parents[1] / "data/format-1-keys.json").read_text())

TOOL = {"type": "function", "function": {"name": "clock", "description": "Tells the time.", "parameters": {}}}
QUESTION = Message("user", "Wie spät ist es?")
CALLING = Message("assistant", "", "Look.", (ToolCall("call00000", "clock", '{"city": "Oslo"}'),))
SCRIPTS = {
    "one turn": Script((QUESTION,)),
    "system": Script((Message("system", "Be brief."), QUESTION)),
    "tools": Script((QUESTION,), (), (TOOL,)),
    "history": Script((QUESTION, CALLING, Message("tool", "Noon", tool_call_id="call00000")), (), (TOOL,)),
    "second turn": Script((QUESTION,), (FollowUp((Message("user", "Sure?"),)),)),
    "tool result": Script((QUESTION,), (FollowUp((Message("tool", "Noon"),), ("clock",)),), (TOOL,)),
}
PARENT = "a" * 32


def key_of(folder, case):
    project = Project(folder, case["folder"]).set(**case.get("recipe", {}))
    project.storage.put(DATASET, b'{"format_version": 1, "date": "2001-02-03"}')
    run, script = prepare(project.recipe), SCRIPTS[case.get("script", "one turn")]
    # The stand-in's tokenizer.json is written by whichever `tokenizers` is installed. The stored samples pin that part.
    model = msgspec.structs.replace(run.settings.model, parts=run.settings.model.parts | {"tokenizer": ""})
    run.settings = msgspec.structs.replace(run.settings, model=model)
    turn = len(script.follow_ups)
    asked = Asked(Prompt("", "set", "", script), case.get("sample", 0), turn)
    parent = SimpleNamespace(id=PARENT) if turn else None
    return run.rules(Mendable())["set"].keys(asked, parent, case.get("resample", 0))[0]


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["key"][:6] + "-" + case["model"])
def test_a_released_key_stays_the_same(tmp_path, model, case):
    assert key_of(tmp_path, case | {"folder": model(case["model"])}) == case["key"]


def test_every_key_differs():
    assert len({case["key"] for case in GOLDEN}) == len(GOLDEN)
