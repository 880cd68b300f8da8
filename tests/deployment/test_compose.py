"""docker-compose.yml's services as plain processes, with its own variables and commands, and two workers."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import requests

from tests.support.airflow import Airflow, DagRun
from tests.support.project import ROOT, Project, questions, wait_for
from tests.support.s3 import conda_program
from tests.support.scripted import free_port
from tracemill.launch.agent import control
from tracemill.launch.agent.network import port_is_free
from tracemill.steps.generate import generate

pytestmark = pytest.mark.slow


def need(program):
    return program or pytest.skip("needs docker-compose, and the packages postgresql and redis-server")


def compose_config(folder, **variables):
    program = need(conda_program("docker-compose", "docker-compose"))
    command = [program, "--profile", "gpu", "config", "--format", "json"]
    return subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def compose_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    shutil.copy(ROOT / "docker-compose.yml", folder)
    assert "run make .env" in compose_config(folder).stderr
    subprocess.run(["make", "-f", ROOT / "Makefile", ".env"], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def compose(compose_folder):
    result = compose_config(compose_folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_images_are_pinned_ports_are_on_loopback_and_services_have_health_checks(compose):
    services = json.loads(compose)["services"]
    assert all(service["image"].partition(":")[2][0].isdigit() for service in services.values() if "image" in service)
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["certificate", "setup"]
    assert services["gpu-worker"]["profiles"] == ["gpu"]


def test_no_secret_is_on_a_command_line(compose, compose_folder):
    services = json.loads(compose)["services"].values()
    commands = json.dumps([[service.get("command"), service.get("healthcheck")] for service in services])
    secrets = dict(line.split("=", 1) for line in (compose_folder / ".env").read_text().split())
    assert secrets and [name for name, secret in secrets.items() if secret in commands] == []


def test_the_store_and_sglangs_image_can_be_changed(compose, compose_folder):
    usual = json.loads(compose)["services"]
    amazon = {"S3_ENDPOINT_URL": "", "S3_ACCESS_KEY_ID": "a", "S3_SECRET_ACCESS_KEY": "b", "S3_OUTPUT": "s3://lake"}
    changed = json.loads(compose_config(compose_folder, SGLANG_TAG="v9", **amazon).stdout)["services"]

    def store(service):
        return [
            service["environment"][f"AWS_{name}"] for name in ("ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
        ]

    assert store(changed["gpu-worker"]) == ["", "a", "b"]
    assert changed["worker"]["environment"]["TRACEMILL_OUTPUT"] == "s3://lake"
    assert store(changed["setup"]) == store(usual["setup"]) == store(usual["worker"])
    assert changed["gpu-worker"]["build"]["args"] == {"SGLANG_TAG": "v9"}


def test_the_gpu_worker_may_pin_memory_and_keeps_its_kernels(compose):
    worker = json.loads(compose)["services"]["gpu-worker"]
    assert worker["ulimits"] == {"memlock": -1, "stack": 64 << 20}
    kept = [volume["target"] for volume in worker["volumes"] if volume["type"] == "volume"]
    assert str(Path(worker["environment"]["SGLANG_CACHE_DIR"]).parent) in kept


def kill_tree(process):
    family = []
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(process.pid)
            family = [parent, *parent.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


class Stack:
    """Only addresses and folders differ from the containers'."""

    def __init__(self, compose, folder, s3_url, exits):
        self.ports = {name: free_port() for name in ("postgres:5432", "redis:6379", "api-server:8080")}
        for address, port in self.ports.items():
            compose = compose.replace(address, f"127.0.0.1:{port}")
        self.url = f"http://127.0.0.1:{self.ports['api-server:8080']}"
        compose = compose.replace("http://seaweedfs:8333", s3_url).replace("http://127.0.0.1:8080", self.url)
        self.services = json.loads(compose.replace("$$", "$"))["services"]
        self.folder = folder
        self.exits = exits

    def environment(self, service, name):
        state = self.folder / name
        state.mkdir(exist_ok=True)
        given = {
            key: value.replace("/state", str(state)) for key, value in self.services[service]["environment"].items()
        }
        return {
            **os.environ,
            **given,
            **{key: os.environ[key] for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")},
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "AIRFLOW__CORE__DAGS_FOLDER": str(self.folder / "dags"),
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(self.ports["api-server:8080"]),
            "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "30",  # by default, five minutes
        }

    def spawn(self, name, command, **options):
        with (self.folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)
        self.exits.callback(kill_tree, process)
        return process

    def start(self, service, *more, name=None):
        name = name or service
        return self.spawn(name, [*self.services[service]["command"], *more], env=self.environment(service, name))

    def healthy(self, service):
        form, *test = self.services[service]["healthcheck"]["test"]
        environment = self.environment(service, service)
        return subprocess.run(test, shell=form == "CMD-SHELL", env=environment, capture_output=True).returncode == 0

    def start_databases(self):
        initdb = Path(
            need(shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None))
        )
        data = Path(self.exits.enter_context(tempfile.TemporaryDirectory()))
        port = str(self.ports["postgres:5432"])
        user = {"user": "nobody", "cwd": data} if os.geteuid() == 0 else {}  # PostgreSQL refuses to run as root
        (data / "password").write_text(self.services["postgres"]["environment"]["POSTGRES_PASSWORD"])
        if user:
            shutil.chown(data, "nobody")
        login = ["-U", "airflow", "--auth-host=scram-sha-256", "--auth-local=trust", f"--pwfile={data}/password"]
        subprocess.run([initdb, "-D", data / "db", "-E", "UTF8", *login], check=True, capture_output=True, **user)
        self.spawn(
            "postgres",
            [initdb.resolve().with_name("postgres"), "-D", data / "db", "-h", "127.0.0.1", "-p", port, "-k", data],
            **user,
        )
        createdb = [initdb.resolve().with_name("createdb"), "-h", data, "-p", port, "-U", "airflow", "airflow"]
        wait_for(lambda: subprocess.run(createdb, capture_output=True).returncode == 0)
        need(shutil.which("redis-server"))
        *shell, script = self.services["redis"]["command"]
        script = script.replace("requirepass", f"bind 127.0.0.1\nport {self.ports['redis:6379']}\nrequirepass")
        self.spawn("redis", [*shell, script], env=os.environ | self.services["redis"]["environment"], cwd=self.folder)


def publish_and_lose_a_worker(airflow, s3, worker):
    """The recipe `wide` makes a shard of each row, and so two batches. Two idle workers take one each."""
    project = airflow.projects["wide"]
    run = DagRun(airflow, "wide", "", trigger=False)
    generate(project.prompts(questions(70)).planned(), 0)
    receipts, held_up, go_on = [], [], threading.Event()

    def watch(data, _):
        receipts.extend(re.findall(rb"^PUT \S*/ready/(\w+)\.json", data))
        if len(receipts) > 20 and re.match(rb"PUT \S*/ready/\w+ ", data) and not go_on.is_set():
            held_up.append(data)
            go_on.wait()

    s3.relay.cut = watch
    run.trigger()
    try:
        wait_for(lambda: len(held_up) >= 2, 300)
        assert [task["state"] for task in run.tasks("write")] == ["running", "running"]
        kill_tree(worker)
    finally:
        go_on.set()
    assert not project.storage.list("versions")
    assert run.ends() == "success" and len(project.rows()) == 70
    assert sorted(task["try_number"] for task in run.tasks("write")) == [1, 2]
    assert len(receipts) == len(set(receipts)) == 141  # no shard or export was written twice
    assert not project.storage.list("work/publishing")

    by_two_workers = [file for file in project.manifest.files if file.content]
    project.storage.delete(["latest.json", *project.storage.list("versions")])
    project.set(output={"parallel_writers": 1}).run()
    assert [file for file in project.manifest.files if file.content] == by_two_workers


@pytest.mark.lengthy
def test_two_workers_that_share_only_s3_finish_a_run_though_one_is_killed(
    compose, s3, model, server, tmp_path, monkeypatch
):
    recipes = tmp_path / "dags/recipes"
    project = Project(recipes, model("qwen3"), "fleet").launch({"gate_file": str(recipes / "gate")})
    project.set(output={"uri": s3.uri}, server={"queue": "gpu"}, generate={"chunk_size": 10, "retry_delay": 1})
    local = Project(recipes, model("qwen3"), "local")
    wide = Project(recipes, model("qwen3"), "wide").attach(server).set(generate={"retry_delay": 1})
    wide.set(output={"uri": s3.uri, "shard_mb": 0.0001, "exports": ["speculators"]})
    shutil.copy(ROOT / "dags/tracemill_dags.py", tmp_path / "dags")
    assert requests.get(f"{s3.relay.url}/healthz", timeout=10).ok  # the container's health check

    def chunks_with_replies():
        return {key.split("/")[3] for key in project.storage.list("work/journal")}

    def stop_servers():
        for name in ("gpu-a", "gpu-b"):
            monkeypatch.setenv("TRACEMILL_HOME", str(tmp_path / name / "tracemill"))
            control.end()

    with ExitStack() as exits:
        exits.callback(stop_servers)
        stack = Stack(compose, tmp_path, s3.relay.url, exits)
        stack.start_databases()
        assert stack.start("setup").wait() == 0, (tmp_path / "setup.log").read_text()
        for service in ("api-server", "scheduler", "dag-processor"):
            stack.start(service)
        quiet = ["--skip-serve-logs", "--concurrency", "1", "--celery-hostname"]  # the log server listens everywhere
        first = stack.start("worker", *quiet, "cpu")
        workers = {name: stack.start("gpu-worker", *quiet, name, name=name) for name in ("gpu-a", "gpu-b")}
        wait_for(lambda: not port_is_free("127.0.0.1", stack.ports["api-server:8080"]), 180)
        for service in ("api-server", "scheduler", "dag-processor"):
            wait_for(lambda service=service: stack.healthy(service), 120)
        password = stack.services["api-server"]["environment"]["ADMIN_PASSWORD"]
        airflow = Airflow(stack.url, password, None, {"fleet": project, "local": local, "wide": wide})
        wait_for(lambda: airflow.call("GET", "dags")["total_entries"] == 4, 120)

        run = DagRun(airflow, "fleet", "", trigger=False)
        project.prompts(questions(20) + questions(20, "[gated]"))
        run.trigger()
        wait_for(lambda: len(project.starts()) == 2 and len(chunks_with_replies()) == 2, 300)
        assert "Generating" in airflow.tab(run).text
        kill_tree(workers["gpu-a"])
        monkeypatch.setenv("TRACEMILL_HOME", str(tmp_path / "gpu-a/tracemill"))
        control.end()  # as when a host is lost
        run.gate.unlink()
        assert run.ends() == "success"
        project.assert_matches(project.ledger(), 40)
        assert len(project.ledger()) == 40 and len(project.manifest.servers) == 2
        assert sorted(task["try_number"] for task in run.tasks("generate")) == [1, 1, 1, 2]
        assert not list((tmp_path / "worker").glob("tracemill/servers/*/state.json"))

        refused = DagRun(airflow, "local", "Plain")
        assert refused.ends() == "failed" and "each worker would see its own" in airflow.tab(refused).text

        stack.start("worker", *quiet, "cpu-b", name="cpu-b")
        publish_and_lose_a_worker(airflow, s3, first)
