"""A user's folder: a recipe, its prompts, and what gets published."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tests.support import forks
from tracemill.dataset import journal
from tracemill.dataset.journal.files import read_traces
from tracemill.dataset.versions.reader import open_version
from tracemill.dataset.versions.verify import verify
from tracemill.launch.plan.fit import assess
from tracemill.recipe import load_recipe
from tracemill.steps.pipeline import run_recipe
from tracemill.steps.plan import plan
from tracemill.steps.prepare import prepare
from tracemill.steps.stage import stage
from tracemill.storage import open_storage

ROOT = Path(__file__).parents[2]
TRACEMILL = str(Path(sys.executable).with_name("tracemill"))


def not_in_ci(*values):
    """A variant of a test that CI has no time for."""
    return pytest.param(*values, marks=pytest.mark.lengthy)


def wait_for(condition, seconds=60):
    """Returns the condition's first true result. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if result := condition():
            return result
        assert asked < deadline, f"still false after {seconds} s"
        # A costly condition, such as a call to Airflow, must leave the processor to the work that it waits for.
        time.sleep(min(1, max(0.05, 4 * (time.monotonic() - asked))))


def cli(*arguments, status=0, cwd=None, **options):
    """Run the real command in a process of its own. Returns its output and error together.

    With any of subprocess's other options, such as `env`, that process is a new program. Otherwise it is a fork.
    """
    command = [TRACEMILL, *map(str, arguments)]
    if options or not forks.can_fork():
        result = subprocess.run(
            command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
        )
    else:
        result = forks.run_command(command, cwd)
    assert result.returncode == status, result.stdout
    assert "Traceback" not in result.stdout
    return result.stdout


def questions(count, directive="", start=0):
    return [f"Question {number} {directive}".strip() for number in range(start, start + count)]


def merged(base, changes):
    """Nested mappings are merged too, and a value of None removes its key."""
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = merged(base[key], value)
        else:
            result[key] = value
    return {key: value for key, value in result.items() if value is not None}


class Project:
    """Begins with five prompts. The methods that change it return it, so that calls can be chained."""

    def __init__(self, folder, model, name="set"):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.path = folder / f"{name}.yaml"
        self.content = {}
        self.set(name=name, model={"path": str(model)}, sources=[{"path": f"{name}.jsonl"}], output={"uri": "out"})
        self.prompts(questions(5))

    def set(self, **changes):
        """Change the recipe, as `merged` does."""
        self.content = merged(self.content, changes)
        self.path.write_text(yaml.safe_dump(self.content, sort_keys=False))
        return self

    def attach(self, *servers):
        return self.set(server={"urls": [server.url for server in servers], "launch": None})

    def launch(self, script=None, **launch):
        """Have tracemill launch the scripted server as though it were SGLang."""
        self.script = self.folder / "script.json"
        self.script.write_text(json.dumps({"ledger_file": str(self.folder / "ledger"), **(script or {})}))
        path = os.pathsep.join([str(ROOT / "tests/support/fake_sglang"), str(ROOT)])
        env = {"PYTHONPATH": path, "SCRIPTED": str(self.script)}
        return self.set(server={"launch": merged({"python": sys.executable, "env": env}, launch), "urls": None})

    def _lines(self, name):
        path = self.folder / name
        if not path.exists():
            return []
        whole_lines = path.read_text().split("\n")[:-1]  # a server may be writing the last
        return [json.loads(line) for line in whole_lines]

    def starts(self):
        """The pid, arguments and environment of each server that was launched."""
        return self._lines("script.starts")

    def ledger(self):
        """The prompt and output ids of each reply that a launched server gave."""
        return self._lines("ledger")

    def prompts(self, rows, file=None):
        """Write a source's file. Each row is a prompt, or a whole record."""
        lines = (json.dumps({"prompt": row} if isinstance(row, str) else row) + "\n" for row in rows)
        (self.folder / (file or f"{self.content['name']}.jsonl")).write_text("".join(lines))
        return self

    @property
    def recipe(self):
        return load_recipe(self.path)

    @property
    def storage(self):
        return open_storage(self.recipe.uri)

    def run(self):
        return run_recipe(self.recipe)

    def launch_plan(self):
        """The topology, and the servers that `check` would show for the first host."""
        with closing(prepare(self.recipe, dry=True).servers()) as servers:
            group = servers.groups[0]
            return servers.topology, group.preparation.plan(group.surveys(), threading.Event(), installs=False)

    def head(self):
        """The first process that a launch would start."""
        return self.launch_plan()[1][0][0]

    def planned(self):
        """A new run that has been staged and planned, and has generated nothing."""
        run = prepare(self.recipe)
        try:
            for source in run.recipe.sources:
                stage(run, source.label)
            plan(run)
        finally:
            run.hold.release()  # as if it had been idle for a while
        return run

    @property
    def manifest(self):
        return open_version(self.recipe.uri).manifest

    def rows(self, kind="data/"):
        """The latest version's rows, after verifying it."""
        version = open_version(self.recipe.uri)
        assert verify(version) == []
        return [row for file in version.files(kind) for row in version.table(file).to_pylist()]

    def journalled_prompts(self):
        """The prompt ids of each reply that is safely stored. Reads a copy, since reading tidies the journal up."""
        storage = self.storage
        with tempfile.TemporaryDirectory() as folder:
            copy = open_storage(folder)
            for key in storage.list("work/journal"):
                copy.put(key, storage.get(key))
            traces = [trace for file in journal.compact(copy) for trace in read_traces(copy, file).values()]
        return [trace.prompt_ids.tolist() for trace in traces]

    def reasons(self):
        """Each quarantined row's reasons, by its last user turn."""
        return {last_user_turn(row): row["reasons"] for row in self.rows("quarantine/")}

    def assert_matches(self, ledger, count):
        """One row for each prompt, each of them exactly a reply that the server gave."""
        rows = self.rows()
        given = {(tuple(entry["prompt"]), tuple(entry["output"])) for entry in ledger}
        assert len(rows) == len({row["conversation_id"] for row in rows}) == count
        for row in rows:
            prompt = tuple(row["input_ids"][: row["prompt_tokens"]])
            output = tuple(row["input_ids"][row["prompt_tokens"] :])
            assert (prompt, output) in given
            assert row["loss_mask"] == [0] * len(prompt) + [1] * len(output)


def last_user_turn(row):
    return next(message["content"] for message in reversed(row["messages"]) if message["role"] == "user")


def verdict(project):
    """What is said of the fit of a launch's first process, with the sentences of each kind joined."""
    topology, servers = project.launch_plan()
    fit = assess(topology.demand, servers[0][0], [process for server in servers for process in server])
    return SimpleNamespace(**{kind: " ".join(getattr(fit, kind)) for kind in ("notes", "warnings", "problems")})
