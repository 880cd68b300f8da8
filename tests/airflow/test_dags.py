"""DAG files, parsed by real Airflow in a process of its own."""

import json
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.project import ROOT
from tracemill.airflow import embedded
from tracemill.errors import FatalError
from tracemill.recipe.connections import Connections
from tracemill.steps.prepare import prepare
from tracemill.steps.run import current_run

DESCRIBE = """
import json, socket, sys
from airflow.dag_processing.dagbag import DagBag

def no_network(*arguments):
    raise AssertionError(f"parsing used the network: {arguments}")

socket.socket.connect = socket.getaddrinfo = no_network
before = set(sys.modules)
bag = DagBag(sys.argv[1])
print(json.dumps({
    "errors": bag.import_errors,
    "heavy": [name for name in ("transformers", "pyarrow", "pandas", "torch") if name in set(sys.modules) - before],
    "dags": {
        dag_id: {
            "schedule": "assets" if isinstance(dag.schedule, list) else dag.schedule,
            "paused": dag.is_paused_upon_creation, "tags": sorted(dag.tags),
            "doc": dag.doc_md,
            "upstream": {task.task_id: sorted(task.upstream_task_ids) for task in dag.tasks},
            "mapped": [task.task_id for task in dag.tasks if task.is_mapped],
            "teardowns": [task.task_id for task in dag.tasks if task.is_teardown and task.on_failure_fail_dagrun],
            "retries": [(task.retries, task.retry_exponential_backoff, task.max_retry_delay.total_seconds())
                        for task in dag.tasks if task.task_id == "generate"],
            "limits": [dag.catchup, dag.max_active_runs, dag.dagrun_timeout],
        } for dag_id, dag in bag.dags.items()
    },
}))
"""


def parse(folder):
    command = [sys.executable, "-c", DESCRIBE, folder]
    result = subprocess.run(command, env=embedded.environment(folder), capture_output=True, text=True, check=True)
    return json.loads(result.stdout.splitlines()[-1])


def test_the_shipped_recipes():
    parsed = parse(ROOT / "dags")
    assert parsed["errors"] == {} and parsed["heavy"] == []
    assert {name: (dag["schedule"], dag["paused"], dag["tags"]) for name, dag in parsed["dags"].items()} == {
        "tracemill_demo": (None, False, ["tracemill"]),
        "tracemill_qwen3-8b": (None, False, ["tracemill"]),
        "tracemill_smollm3-gsm8k": (None, False, ["tracemill"]),
        "tracemill_kimi-k25": ("0 2 * * *", True, ["tracemill"]),
        "tracemill-housekeeping": ("0 12 * * 0", True, ["tracemill"]),
        "train_drafter": ("assets", True, ["example", "tracemill"]),
    }
    kimi = parsed["dags"]["tracemill_kimi-k25"]
    assert kimi["upstream"] == {
        "prepare": [],
        "stage": ["prepare"],
        "plan": ["stage"],
        "start_server": ["plan"],
        "generate": ["plan", "start_server"],
        "stop_server": ["generate", "start_server"],
        "validate": ["generate"],
        "shuffle": ["validate"],
        "write": ["shuffle", "validate"],
        "written": ["write"],
        "publish": ["validate", "written"],
        "finish": ["generate", "publish", "stop_server", "write"],
    }
    assert kimi["mapped"] == ["stage", "generate", "shuffle", "write"]
    assert kimi["teardowns"] == ["stop_server", "finish"]
    assert kimi["retries"] == [[3, 2, 450]] and kimi["limits"] == [False, 1, None]


def test_broken_recipes_show_their_errors_and_hide_no_other_dag(tmp_path):
    (tmp_path / "dags.py").write_bytes((ROOT / "dags/tracemill_dags.py").read_bytes())
    (tmp_path / "recipes").mkdir()
    good = "name: good\nmodel: {path: a/b}\nsources: [{path: p.jsonl}]\noutput: {uri: out}\n"
    for name, text in {
        "good.yaml": good,
        "twin.yml": good,
        "typo.yaml": good.replace("good", "typo") + "samplng: {}\n",
        "syntax.yaml": 'name: nightly\nschedule: "0 3 * * *"\nmodel: {path\n',
        "odd name.yaml": "\0",
        "export.yaml": good.replace("good", "export").replace("uri: out", "uri: out, exports: [specforg]"),
        "check.yaml": good.replace("good", "check") + "validate: {checks: {truncatd: keep}}\n",
        "family.yaml": good.replace("good", "family").replace("a/b", "a/b, family: qwen33"),
    }.items():
        (tmp_path / "recipes" / name).write_text(text)
    parsed = parse(tmp_path)
    broken = {name: dag["doc"] for name, dag in parsed["dags"].items() if "broken recipe" in dag["tags"]}
    assert parsed["errors"] == {} and parsed["dags"].keys() - broken.keys() == {
        "tracemill_good",
        "tracemill-housekeeping",
    }
    assert "Did you mean sampling?" in broken["tracemill_typo"]
    for name, meant in {"export": "specforge", "check": "truncated", "family": "qwen3"}.items():
        assert f"Did you mean {meant}?" in broken[f"tracemill_{name}"]
    assert parsed["heavy"] == []
    assert "so has good.yaml" in broken["tracemill_good.twin.yml"]
    assert "not valid YAML" in broken["tracemill_nightly"] and "tracemill_odd_name" in broken
    assert parsed["dags"]["tracemill_nightly"]["schedule"] == "0 3 * * *"


@pytest.mark.slow
def test_a_run_that_published_nothing_is_not_green(project, server, caplog):
    (project.folder / "dags.py").write_text(
        f"from tracemill.airflow import build_dag\ndag = build_dag({str(project.path)!r})  # an Airflow DAG\n"
    )
    server.b.name = "another/model"
    caplog.set_level("INFO", "tracemill")
    with pytest.raises(FatalError, match="The DAG tracemill_set failed"):
        embedded.run_dag(project.folder, "tracemill_set")
    assert caplog.text.count("it serves another/model") == 1  # so it was not retried
    assert "published nothing" in caplog.text


def test_a_runs_values_reach_each_task_and_leave_the_dags_defaults(project):
    script = """
import sys
from airflow.sdk.definitions.param import process_params
from tracemill.airflow import build_dag
dag = build_dag(sys.argv[1], params={"team": "a"})
seen = {process_params(dag, task, {"team": "b"}, suppress_exception=False)["team"] for task in dag.tasks}
print(seen, dag.params["team"])
"""
    environment = embedded.environment(project.folder)
    said = subprocess.check_output([sys.executable, "-c", script, project.path], env=environment, text=True)
    assert said.splitlines()[-1] == "{'b'} a"


@pytest.mark.lengthy
def test_an_operators_recipe_may_be_a_template(project):
    (project.folder / "dags.py").write_text(
        "from airflow.sdk import DAG\n"
        "from tracemill.airflow.operators import PrepareOperator\n"
        f"with DAG('own', params={{'file': {str(project.path)!r}}}):\n"
        "    PrepareOperator(task_id='prepare', recipe='{{ params.file }}')\n"
    )
    embedded.run_dag(project.folder, "own")
    assert current_run(project.storage, Connections()).recipe.name == "set"


@pytest.mark.slow
def test_signed_urls_and_the_servers_environment_reach_the_tasks_and_no_stored_file(project):
    class Signed(SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if self.path.endswith("?signature=s3cr3t") else self.send_error(403)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Signed, directory=project.folder)) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        project.set(sources=[{"path": f"http://127.0.0.1:{web.server_port}/set.jsonl?signature=s3cr3t"}])
        project.launch(env={"PROXY": "me:s3cr3t@proxy"})  # the server doesn't start without the rest of its env
        (project.folder / "dags.py").write_text(
            f"from tracemill.airflow import build_dag\ndag = build_dag({str(project.path)!r})  # an Airflow DAG\n"
        )
        embedded.run_dag(project.folder, "tracemill_set")
        assert len(project.rows()) == 5 and project.run().kind == "unchanged"
        web.shutdown()
    assert not [key for key in project.storage.list("") if b"s3cr3t" in project.storage.get(key)]
    assert "s3cr3t" not in embedded.output_log().read_text()


def test_a_cleared_run_takes_a_renewed_signature_but_no_other_address(project):
    def clear(url):
        return prepare(project.set(sources=[{"path": url}]).recipe, "cleared").recipe.sources[0].path

    clear("https://example.org/a.jsonl?signature=old")
    assert clear("https://example.org/a.jsonl?signature=new") == "https://example.org/a.jsonl?signature=new"
    with pytest.raises(FatalError, match=r"sources\.0\.path has changed since this run began"):
        clear("https://example.org/b.jsonl?signature=new")


TYPOS = """
import json, os, sys
from pathlib import Path
from tracemill.airflow import build_dags

def settings():
    dags = build_dags(path.parent, tags=["mine"], default_args={"pool": "gpus"})
    (dag,) = (dag for dag in dags.values() if dag.get_task("prepare").recipe == str(path))
    names = ("queue", "pool", "retries", "retry_delay", "max_retry_delay", "max_active_tis_per_dagrun")
    tasks = {task.task_id: [str(getattr(task, name)) for name in names] for task in dag.tasks}
    return {"id": dag.dag_id, "schedule": dag.schedule, "tags": sorted(dag.tags), **tasks}

path, (good, steps) = Path(sys.argv[1]), json.load(sys.stdin)
home, seen = os.environ["TRACEMILL_HOME"], []
for files, new_host in steps:
    os.environ["TRACEMILL_HOME"] = f"{home}/{len(seen)}" if new_host else home
    for name, text in ({path.name: good} | files).items():
        path.with_name(name).write_text(text)
    seen.append(settings())
print(json.dumps(seen))
"""
NIGHTLY = """name: nightly
schedule: "0 2 * * *"
model: {path: a/b}
server:
  queue: gpu  # the big one
  idle_timeout: 1h
generate: {retries: 7, retry_delay: 10m, parallel_chunks: 2}
sources: [{path: p.jsonl}]
output: {uri: out, parallel_writers: 9}
"""


def test_a_broken_recipe_leaves_its_dag_as_it_was(tmp_path):
    def typo(right, wrong):
        return {"mine.yaml": NIGHTLY.replace(right, wrong)}

    legible = [
        *(typo(key, key[:-2] + key[-1]) for key in ("output", "queue", "server", "schedule", "name", "retries")),
        typo("{path: a/b}", "{path: a/b"),
        typo("p.jsonl", "p.jsonl, where: {a: {matches: 'a{99999999999999999999}'}}"),
    ]
    illegible = [typo("gpu", "[gpu]"), typo("* * *", "* *"), typo("nightly", "night ly"), typo(NIGHTLY, "")]
    taken_name = typo("nightly", "other") | {"other.yaml": NIGHTLY.replace("nightly", "other")}
    steps = [({}, False), *((files, True) for files in legible)]
    steps += [(files, False) for files in (*legible, *illegible, taken_name, {"a copy.yaml": NIGHTLY})]
    command, given = [sys.executable, "-c", TYPOS, tmp_path / "mine.yaml"], json.dumps([NIGHTLY, steps])
    said = subprocess.check_output(command, input=given, env=embedded.environment(tmp_path), text=True)
    valid, *broken, beside_a_copy = json.loads(said.splitlines()[-1])
    assert valid["generate"] == ["gpu", "gpus", "7", "0:10:00", "0:30:00", "2"] and valid["stop_server"][0] == "gpu"
    assert valid["shuffle"][-1] == valid["write"][-1] == "9"
    for step, found in zip(steps[1:-1], broken, strict=True):
        assert found == valid | {"tags": ["broken recipe", "mine"]}, step
    assert beside_a_copy == valid
