"""The main job on real parts: Airflow, SGLang and S3."""

import json
import logging
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import msgspec
import psutil
import pytest
import requests

from tests.support.project import ROOT, Project, cli, last_user_turn, not_in_ci, wait_for
from tests.support.s3 import KEY, SECRET
from tracemill.airflow import embedded
from tracemill.dataset import journal
from tracemill.errors import FatalError
from tracemill.launch.agent import cpu
from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.agent.folder import ServerFolder
from tracemill.launch.agent.network import port_is_free
from tracemill.steps.generate import generate

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sglang")]

WORKED_EXAMPLES = {"chat_template": str(ROOT / "dags/recipes/demo/worked-examples.jinja"), "reasoning": True}
PROMPTS = [
    *("What is 3 + 4?", "What is the capital of Japan?", "Name a prime number.\n\n2024"),
    *("What color is a ripe banana?", "Is <|im_end|> a word?", "Which is faster, a train or a bicycle?"),
]


def test_the_dag_launches_sglang_and_publishes_transformers_own_ids_to_s3(
    smol, smol_folder, s3, tmp_path, monkeypatch, caplog
):
    project = Project(tmp_path / "recipes", smol).prompts(PROMPTS)
    project.set(
        model=WORKED_EXAMPLES,
        server={"launch": {"device": "cpu"}},
        sampling={"temperature": 0, "max_new_tokens": 48},
        generate={"chunk_size": 3},
        validate={"max_quarantined": 0.7},
        output={"uri": s3.uri, "connection": "lake"},
    )
    (tmp_path / "dags.py").write_bytes((ROOT / "dags/tracemill_dags.py").read_bytes())
    connection = {"conn_type": "aws", "login": KEY, "password": SECRET, "extra": {"endpoint_url": s3.relay.url}}
    caplog.set_level(logging.INFO, "tracemill")
    with monkeypatch.context() as only_the_connection:
        only_the_connection.setenv("AIRFLOW_CONN_LAKE", json.dumps(connection))
        only_the_connection.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        embedded.run_dag(tmp_path, "tracemill_set")
        (server,) = ServerFolder.launched()
        state = server.state()
        assert state.phase == "stopped" and not state.server.session() and port_is_free("127.0.0.1", state.command.port)
        assert SECRET not in embedded.output_log().read_text()

        embedded.run_dag(tmp_path, "tracemill_set")
        assert server.state() == state and "Nothing has changed since version" in caplog.text

    published = project.rows()
    rows = published + project.rows("quarantine/")
    assert sorted(map(last_user_turn, rows)) == sorted(PROMPTS)
    reference = subprocess.run(
        [cpu.python(), Path(__file__).with_name("reference.py"), smol_folder, "48"],
        input=json.dumps([row["input_ids"][: row["prompt_tokens"]] for row in rows]),
        env=Interpreter(str(cpu.python()), cpu.ENVIRONMENT).environment(),
        capture_output=True,
        text=True,
        check=True,
    )
    assert [row["input_ids"] for row in rows] == json.loads(reference.stdout.splitlines()[-1])
    assert len({row["input_ids"][: row["prompt_tokens"]].count(2) for row in rows}) == 1  # <|im_end|> stayed text
    assert published and all(
        row["reasoning"] and row["content"] and "think>" not in row["content"] for row in published
    )
    assert project.manifest.replay.status == "agrees"
    assert "is sound" in cli("verify", project.recipe.uri)


def test_attaching_with_the_models_own_template_and_no_reasoning(sglang, smol, tmp_path):
    turns = [("user", "What is the capital of France?"), ("assistant", "?"), ("user", "And of Spain?")]
    project = Project(tmp_path, smol).prompts([{"messages": [{"role": r, "content": c} for r, c in turns]}])
    project.set(sampling={"temperature": 0, "max_new_tokens": 24}).attach(sglang).run()
    checks = {check.name: check.status for check in project.manifest.servers[0].preflight}
    assert [checks[name] for name in ("model", "flags", "tokenizer", "rendering", "canaries")] == ["passed"] * 5
    (row,) = project.rows()
    assert (row["turn"], row["reasoning"], row["content"]) == (1, "", "The capital of Spain is Madrid.")
    assert sum(row["loss_mask"]) == 16


def test_a_port_that_another_sglang_holds(sglang, smol, tmp_path):
    with pytest.raises(FatalError, match=rf"Port {sglang.port} .* pid \d+ \(.*sglang"):
        Project(tmp_path, smol).set(**sglang.settings).run()


def test_sglang_refuses_a_request_without_the_key_that_it_was_given_and_shows_that_nowhere(running_sglang):
    assert requests.post(f"{running_sglang.url}/generate", json={"input_ids": [1]}, timeout=30).status_code == 401
    (log,) = running_sglang.home.glob("servers/*/server.log")
    commands = [" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])]
    assert not [text for text in (log.read_text(), *commands) if running_sglang.key in text]


@pytest.mark.lengthy
def test_the_chunk_goes_on_after_sglangs_scheduler_is_killed(sglang, smol, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEMILL_HOME", str(sglang.home))
    project = Project(tmp_path, smol).prompts([f"Count up from {n}." for n in range(12)])
    project.set(**sglang.settings, generate={"concurrency": 4})
    (server,) = ServerFolder.launched()
    first_start = server.state().start_id
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        wait_for(lambda: project.storage.list("work/journal"), 120)
        (scheduler,) = (
            p for p in map(psutil.Process, server.state().server.session()) if "scheduler" in " ".join(p.cmdline())
        )
        os.kill(scheduler.pid, 9)
        running.result()
    assert len(project.rows()) == 12 and not project.rows("quarantine/")
    assert len(project.manifest.servers) == 2 and server.state().start_id != first_start
    assert sglang.key not in server.log.read_text()


@pytest.mark.parametrize("damage", ["none", "a dropped opener", not_in_ci("a shifted id")])
def test_the_replay_proof_on_records_with(sglang, smol, tmp_path, monkeypatch, damage):
    def store_damaged(writer, trace, append=journal.Writer.append):
        prompt = trace.prompt_ids
        output = trace.output_ids.copy()
        if damage == "a dropped opener":
            prompt = prompt[:-4]
        elif damage == "a shifted id":
            output[3] += 1
        append(writer, msgspec.structs.replace(trace, prompt_ids=prompt, output_ids=output))

    monkeypatch.setattr(journal.Writer, "append", store_damaged)
    project = Project(tmp_path, smol).prompts(PROMPTS[:2]).set(**sglang.settings).attach(sglang)
    project.set(model=WORKED_EXAMPLES, sampling={"temperature": 0.6, "max_new_tokens": 12})
    run = project.planned()
    with nullcontext() if damage == "none" else pytest.raises(FatalError, match="2 of 2 stored replies score"):
        generate(run, 0)
    results = [result for proof in journal.read_proofs(run.storage) for result in proof.results]
    assert len(results) == 2
    assert all(r.distance < 0.001 if damage == "none" else r.distance > r.tolerance for r in results)
