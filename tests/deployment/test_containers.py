"""The real Dockerfile and docker-compose.yml, built and run by Docker Compose on podman. Base images are stand-ins."""

import json
import os
import re
import shutil
import socket
import ssl
import uuid
from contextlib import suppress

import pytest
import requests
import yaml
from transformers import AutoTokenizer

from tests.deployment.podman import private_podman, run
from tests.support.airflow import Airflow
from tests.support.project import ROOT, last_user_turn, wait_for
from tests.support.s3 import conda_program
from tracemill.dataset.versions.reader import open_version
from tracemill.dataset.versions.verify import verify

pytestmark = [pytest.mark.slow, pytest.mark.lengthy, pytest.mark.timeout(5400)]

PROGRAMS = ("podman", "runc", "catatonit", "slirp4netns", "iptables", "dnsmasq", "debootstrap", "micromamba")
# All that differs from a deployment: the test's host need have no GPU, and may not allow unlimited locked memory.
WITHOUT_GPUS = "services: {gpu-worker: {deploy: !reset null, ulimits: !reset null}}"
ON_THE_GPU_QUEUE = """
import os, subprocess
from airflow.sdk import dag, task

@dag(is_paused_upon_creation=False)
def which_python():
    @task(queue="gpu")
    def ask():
        code = "import shutil, sys; print(sys.prefix, shutil.which('python3'))"
        return subprocess.check_output([os.environ["TRACEMILL_SGLANG_PYTHON"], "-c", code], text=True).split()

    ask()

which_python()
"""


class Stack:
    """A user's clone, in which `make .env` has run."""

    def __init__(self, folder, podman):
        self.folder = folder
        self.podman = podman
        self.secrets = dict(line.split("=", 1) for line in (folder / ".env").read_text().split())
        self.program = conda_program("docker-compose", "docker-compose")

    def compose(self, *arguments):
        docker = {"DOCKER_HOST": self.podman.url, "DOCKER_CONFIG": str(self.folder / ".docker"), "DOCKER_BUILDKIT": "0"}
        return run(self.program, *arguments, cwd=self.folder, env={"PATH": os.environ["PATH"], **docker})

    def base_images(self):
        services = json.loads(self.compose("config", "--format=json"))["services"]
        dockerfile = (self.folder / "Dockerfile").read_text()
        tag = re.search(r"SGLANG_TAG=(\S+)", dockerfile)[1]
        built_on = re.findall(r"(?m)^FROM (\S+)", dockerfile.replace("${SGLANG_TAG}", tag))
        return [*built_on, *(service["image"] for service in services.values() if "image" in service)]

    def up(self, *services):
        self.compose("up", "--detach", "--no-recreate", "--wait", *services)
        self.airflow = Airflow("http://127.0.0.1:8080", self.secrets["ADMIN_PASSWORD"], None, {})

    def container(self, service):
        return json.loads(self.podman("inspect", self.compose("ps", "--quiet", service).strip()))[0]

    def dags(self):
        return {dag["dag_id"]: dag for dag in self.airflow.call("GET", "dags")["dags"]}

    def trigger(self, dag_id):
        """Returns the run's path in the API."""
        wait_for(lambda: dag_id in self.dags(), 600)
        run_id = uuid.uuid4().hex
        self.airflow.call("POST", f"dags/{dag_id}/dagRuns", dag_run_id=run_id, logical_date=None)
        return f"dags/{dag_id}/dagRuns/{run_id}"

    def succeeds(self, dag_run):
        """Returns the logs of the run's tasks, which the API server fetches from the workers."""
        wait_for(lambda: self.airflow.call("GET", dag_run)["state"] in ("success", "failed"), 2400)
        logs = ""
        for task in self.airflow.call("GET", f"{dag_run}/taskInstances")["task_instances"]:
            if task["try_number"]:
                path = f"{dag_run}/taskInstances/{task['task_id']}/logs/{task['try_number']}"
                lines = self.airflow.call("GET", f"{path}?map_index={task['map_index']}")["content"]
                logs += "".join(f"{json.dumps(line)}\n" for line in lines)
        assert self.airflow.call("GET", dag_run)["state"] == "success", logs
        return logs


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    if os.geteuid() or not all(map(shutil.which, PROGRAMS)):
        pytest.skip("needs root, and the programs that docs/deployment.md lists")
    clone = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # deleted, and not yet committed
            shutil.copy(ROOT / name, clone / name)
    (clone / "docker-compose.override.yml").write_text(WITHOUT_GPUS)
    (clone / "dags/which_python.py").write_text(ON_THE_GPU_QUEUE)
    run("make", ".env", cwd=clone)
    with private_podman(tmp_path_factory.mktemp("podman")) as podman:
        stack = Stack(clone, podman)
        podman.make_debian()
        for image in stack.base_images():
            podman.make_stand_in(image)
        stack.compose("build", "setup")  # unlike Docker, podman would build the same layers for all services at once
        try:
            stack.up()
            yield stack
        finally:
            print(stack.compose("--profile=gpu", "logs", "--tail=40"))


@pytest.fixture
def published(stack, monkeypatch):
    """Opens a data set's latest version through the port that the host sees."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:8333")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tracemill")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", stack.secrets["S3_SECRET"])
    return lambda name: open_version(f"s3://datasets/{name}")


def test_the_demo_reaches_s3_and_outlasts_the_containers(stack, published):
    first = stack.trigger("tracemill_demo")
    logs = stack.succeeds(first)

    version = published("demo")
    assert verify(version) == []
    rows, quarantined = (
        [row for file in version.files(kind) for row in version.table(file).to_pylist()]
        for kind in ("data/", "quarantine/")
    )
    lines = [line for file in (ROOT / "dags/recipes/demo").glob("*.jsonl") for line in file.read_text().splitlines()]
    assert len({row["conversation_id"] for row in rows + quarantined}) == len(lines) and rows
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for row in rows:
        prompt, reply = row["input_ids"][: row["prompt_tokens"]], row["input_ids"][row["prompt_tokens"] :]
        assert row["loss_mask"] == [0] * len(prompt) + [1] * len(reply)
        assert any(json.dumps(last_user_turn(row)) in line for line in lines)
        assert last_user_turn(row) in tokenizer.decode(prompt)
        thought, answer = tokenizer.decode(reply).split("</think>")
        assert thought.replace("<think>", "").strip() == row["reasoning"].strip()
        assert answer.strip() == row["content"].strip() + tokenizer.eos_token
    print(f"{len(rows)} rows are published, and {len(quarantined)} are quarantined")

    assert version.manifest.version in logs
    assert version.manifest.version in stack.airflow.data_set_tab("tracemill_demo").text
    assert "sglang" not in stack.podman("top", stack.container("worker")["Id"], "args")
    said = logs + stack.compose("logs")
    assert [name for name, secret in stack.secrets.items() if secret in said] == []

    stack.compose("down")
    stack.up()
    assert version.manifest.version in stack.succeeds(first)
    assert "Nothing has changed" in stack.succeeds(stack.trigger("tracemill_demo"))
    assert published("demo").manifest == version.manifest and verify(published("demo")) == []


def test_no_service_runs_as_root_or_has_a_secret_on_its_command_line(stack):
    for service in ("postgres", "redis", "seaweedfs", "api-server", "scheduler", "dag-processor", "worker"):
        container = stack.container(service)
        assert "root" not in stack.podman("top", container["Id"], "user").split()
        commands = json.dumps(container["Args"]) + stack.podman("top", container["Id"], "args")
        assert [name for name, secret in stack.secrets.items() if secret in commands] == []


def test_the_stores_ask_for_credentials_also_at_their_containers_addresses(stack):
    """On Linux, every account of the host can reach these, whichever ports are published."""

    def address(service):
        return stack.container(service)["NetworkSettings"]["Networks"]["tracemill_default"]["IPAddress"]

    with socket.create_connection((address("redis"), 6379), timeout=30) as redis:
        redis.sendall(b"PING\r\n")
        assert redis.recv(100).startswith(b"-NOAUTH")
    assert requests.get(f"http://{address('seaweedfs')}:8333/datasets", timeout=30).status_code == 403

    sockets = stack.podman("exec", stack.container("seaweedfs")["Id"], "cat", "/proc/net/tcp", "/proc/net/tcp6")
    listening_everywhere = re.findall(r" 0+:(\w{4}) 0+:0000 0A ", sockets)
    assert {int(port, 16) for port in listening_everywhere} == {8333, 18333}
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False
    tls.verify_mode = ssl.CERT_NONE
    tls.set_alpn_protocols(["h2"])
    with (
        pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
        tls.wrap_socket(socket.create_connection((address("seaweedfs"), 18333), timeout=30)) as grpc,
    ):
        grpc.recv(100)


def test_a_broken_recipe_keeps_its_dag_in_a_new_container(stack):
    wait_for(lambda: "tracemill_qwen3-8b" in stack.dags(), 600)
    stack.compose("rm", "--stop", "--force", "dag-processor")
    recipe = stack.folder / "dags/recipes/qwen3-8b.yaml"
    recipe.write_text("name: other\n: [")
    stack.up("--no-deps", "dag-processor")

    def broken():
        return [name for name, dag in stack.dags().items() if "broken recipe" in str(dag["tags"])]

    assert wait_for(broken, 600) == ["tracemill_qwen3-8b"]


def test_a_run_outlasts_a_killed_worker(stack, published):
    recipe = yaml.safe_load((stack.folder / "dags/recipes/demo.yaml").read_text())
    recipe |= {"name": "killed", "sources": [{"path": "demo/arithmetic.jsonl", "limit": 8}]}
    (stack.folder / "dags/recipes/killed.yaml").write_text(yaml.safe_dump(recipe))
    dag_run = stack.trigger("tracemill_killed")

    def chunks():
        tasks = stack.airflow.call("GET", f"{dag_run}/taskInstances")["task_instances"]
        return [(task["state"], task["try_number"]) for task in tasks if task["task_id"] == "generate"]

    wait_for(lambda: chunks() == [("running", 1)], 2400)
    # Unlike `podman kill`, this is not taken for the user's wish to stop the service.
    kill = "import psutil; [child.kill() for child in psutil.Process(1).children()]"
    stack.podman("exec", "--detach", stack.container("worker")["Id"], "python", "-c", kill)
    stack.succeeds(dag_run)
    assert chunks() == [("success", 2)] and stack.container("worker")["RestartCount"] == 1
    version = published("killed")
    assert verify(version) == []
    assert version.manifest.counts.published + version.manifest.counts.quarantined == 8


def test_the_gpu_worker_takes_its_queue_and_leaves_sglang_the_images_python(stack):
    stack.up("--no-deps", "gpu-worker")
    dag_run = stack.trigger("which_python")
    assert "Returned value was" in stack.succeeds(dag_run)
    answer = stack.airflow.call("GET", f"{dag_run}/taskInstances/ask/xcomEntries/return_value")["value"]
    assert answer == ["/opt/sglang", "/opt/sglang/bin/python3"]
