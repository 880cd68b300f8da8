"""`tracemill.check` and `tracemill.run` as a notebook calls them, and the commands' `--json`."""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

import tracemill
from tests.docs.manual import blocks_on, names_on
from tests.support.forks import run_and_kill
from tests.support.pages import printed
from tests.support.project import Project, questions, wait_for
from tracemill.cli import app
from tracemill.errors import UsageError

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture
def log(monkeypatch, caplog):
    """Our logger, as it is in a program that has not set it up."""
    caplog.set_level(logging.WARNING)  # an earlier test may have imported Airflow, which lowers it
    log = logging.getLogger("tracemill")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    level = log.level
    log.setLevel(logging.NOTSET)
    yield log
    log.setLevel(level)


def in_a_running_loop(function):
    """As a notebook's kernel calls a cell. `asyncio.run` would catch the interrupt for itself."""

    async def cell():
        return function()

    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(cell())
    finally:
        loop.close()


def as_json(*arguments, status=0):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def undocumented(content):
    """The fields that docs/python.md doesn't name. The keys of a nested mapping are data, and not fields."""
    nested = [item for value in content.values() if isinstance(value, list) for item in value if isinstance(item, dict)]
    return (set(content) - names_on("docs/python.md")).union(*map(undocumented, nested))


def test_the_manuals_notebook_works_inside_a_running_loop(tmp_path, model, server, log, monkeypatch, capsys):
    project = Project(tmp_path, model("qwen3"), name="recipe").attach(server)
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGINT)
    *cells, quietening = (block.text for block in blocks_on("docs/python.md") if block.language == "python")
    names = {}

    in_a_running_loop(lambda: exec("\n".join(cells), names))

    trial, result = names["trial"], names["result"]
    assert (trial.outcome, trial.rows, trial.projection.prompts) == ("trial", 2, 5)
    assert "The full run: 5 prompts" in repr(trial) and len(tracemill.load(trial.uri)) == 2
    assert (result.outcome, result.version, result.projection) == ("published", project.manifest.version, None)
    assert names["rows"].to_list() == project.rows() and len(server.ledger) == result.rows == 5
    assert result.tokens == sum(len(reply["output"]) for reply in server.ledger)
    assert repr(result).startswith(printed("show", result.uri, "--rows", 0).strip())
    assert undocumented(json.loads(json.dumps(trial.as_dict()))) == set()
    assert "Published version" in capsys.readouterr().err
    assert (log.handlers, log.level, signal.getsignal(signal.SIGINT)) == ([], logging.NOTSET, handler)

    exec(quietening)
    assert tracemill.run("recipe.yaml").outcome == "unchanged" and capsys.readouterr() == ("", "")


def test_a_plan_that_asks_its_server_works_inside_a_running_loop(project_for):
    project, _ = project_for("qwen3", slots=600)
    project.prompts(questions(1100))  # one chunk, but only if the server has told its slots

    assert in_a_running_loop(lambda: tracemill.check(project.path)).chunks == 1


def test_an_interrupt_stops_a_run_and_the_same_process_goes_on(project_for, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    project, server = project_for("qwen3", gate_file=str(gate))
    project.prompts([*questions(3), "Last [gated]"])

    def interrupt():
        wait_for(lambda: len(server.ledger) == 3)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt, match="run again to resume"):
        in_a_running_loop(lambda: tracemill.run(project.path))
    assert as_json("status", project.path)["phase"] == "stopped"

    gate.unlink()
    assert in_a_running_loop(lambda: tracemill.run(project.path)).rows == 4
    project.assert_matches(server.ledger, 4)


@pytest.mark.parametrize("trial", [0, -1, True, "2", 0.5])
def test_a_trial_that_is_no_number_of_rows_starts_no_run(tmp_path, model, trial):
    with pytest.raises(UsageError, match="is not a number of rows"):
        tracemill.run(Project(tmp_path, model("qwen3")).path, trial=trial)
    assert not (tmp_path / "out").exists()


def test_a_recipe_has_to_be_a_path():
    with pytest.raises(UsageError, match="path of a recipe's YAML file, and not a dict"):
        tracemill.check({"name": "set"})


def test_check_gives_one_result_in_python_as_text_and_as_json(project):
    plain, with_tools = ({"messages": [{"role": "user", "content": text}]} for text in ("Hello", "Is it raining?"))
    project.prompts([plain, with_tools | {"tools": [WEATHER]}, plain, {"messages": []}])

    checked = tracemill.check(project.path)
    content = as_json("check", project.path)

    assert content == checked.as_dict() and undocumented(content) == set()
    assert repr(checked).split() == printed("check", project.path).split()
    (source,) = content["sources"]
    assert [source[count] for count in ("read", "duplicate", "rejected", "selected")] == [4, 1, 1, 2]
    assert ["weather" in prompt["text"] for prompt in source["prompts"]] == [False, True]
    assert "Work left: 2 of 2 prompts, in 1 chunk." in repr(checked) and "(messages and tools, " in repr(checked)
    assert any("rejected rows" in warning for warning in content["warnings"])


def test_a_refused_launch_is_in_the_result_and_no_secret_is(project):
    args = {"download_dir": "https://me:hunter2@example.org/a?signature=hunter2"}
    project.launch(python="/opt/none/python", args=args, env={"HTTPS_PROXY": "http://me:hunter2@127.0.0.1:9"})

    content = as_json("check", project.path, status=1)
    checked = tracemill.check(project.path)

    assert "is not a program here" in content["refusals"][0] and content["refusals"][0] in repr(checked)
    assert "https://example.org/a" in content["processes"][0]["command"] and undocumented(content) == set()
    assert "hunter2" not in json.dumps(content) + repr(checked)


def test_status_and_versions_as_json_and_a_killed_run_is_not_running(project):
    assert as_json("status", project.path)["phase"] == "not run"
    assert run_and_kill(project.path, before_write=1, pattern="work/journal")
    killed = as_json("status", project.path)
    assert (killed["phase"], killed["tokens_per_second"], killed["outcome"]) == ("stopped", 0, None)
    said = printed("status", project.path)
    assert "The run has stopped." in said and "running" not in said

    result = tracemill.run(project.path)
    status = as_json("status", project.path)
    versions = as_json("versions", project.recipe.uri)

    assert (status["phase"], status["uri"]) == ("finished", result.uri)
    assert status["sources"] == [{"name": "set", "done": 5, "total": 5}]
    (listed,) = versions["versions"]
    assert (listed["uri"], listed["rows"], listed["tokens"]) == (result.uri, 5, result.tokens)
    assert listed["notes"] == ["latest"] and undocumented(status) | undocumented(versions) == set()


def test_the_release_is_told_and_the_package_imports_nothing_else():
    assert printed("--version") == f"tracemill {version('tracemill')}\n"
    code = "import sys; before = set(sys.modules); import tracemill; print(*set(sys.modules) - before)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names] == ["tracemill"]
