"""An example: train a drafter whenever the Qwen3-8B data set has a new latest version.

It starts paused. Its worker, on the queue `gpu`, needs `speculators` and `vllm` on PATH; docs/training.md has the rest.
"""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from typing import Any

from airflow.sdk import dag, task
from airflow.sdk.exceptions import AirflowFailException

from tracemill.airflow import dataset_asset

TRACES = dataset_asset("qwen3-8b")
DRAFTER = "eagle3"  # or peagle, dflash, dflash2, dspark, xpress, mtp
# The target model, which makes the hidden states, takes as many as it generated on. The drafter takes the next.
GPUS = ["0", "1"]
PORT = 8000  # speculators asks on this port
LOADING_SECONDS = 3600


def health() -> int | None:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", PORT, timeout=10)
        connection.request("GET", "/health")
        return connection.getresponse().status
    return None


@contextmanager
def hidden_state_server(command: Sequence[str], gpus: Sequence[str]) -> Iterator[None]:
    if health():
        raise AirflowFailException(f"Another server has port {PORT}, and the trainer would ask that one. Stop it.")
    server = subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}, process_group=0)
    try:
        deadline = time.monotonic() + LOADING_SECONDS
        while health() != 200:
            if server.poll() is not None or time.monotonic() > deadline:
                raise AirflowFailException("vLLM did not come up. Its output is above.")
            time.sleep(1)
        yield
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(4)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # its workers hold the GPUs


@dag(schedule=[TRACES], is_paused_upon_creation=True, max_active_runs=1, doc_md=__doc__, tags=["tracemill", "example"])
def train_drafter() -> None:
    @task(queue="gpu")
    def train(**context: Any) -> None:
        from tempfile import TemporaryDirectory

        from tracemill import pull
        from tracemill.home import folder

        if not (events := context["triggering_asset_events"][TRACES]):
            raise AirflowFailException("A new version triggers this DAG. To train by hand, use `tracemill pull`.")
        published = max((event.extra for event in events), key=lambda extra: extra["version"])
        checkpoints = folder("drafters", published["version"])
        with TemporaryDirectory(dir=checkpoints) as scratch:
            uri = published["uri"]
            connection = published["connection"]
            pulled = pull(uri, f"{scratch}/traces", "speculators", connection=connection, drafter=DRAFTER)
            if not pulled.server:
                raise AirflowFailException("This version doesn't tell how many layers its model has. Train by hand.")
            taken = pulled.server_gpus
            if len(GPUS) <= taken:
                raise AirflowFailException(f"The target model takes {taken} GPUs and the drafter one. Add to GPUS.")
            env = os.environ | {"CUDA_VISIBLE_DEVICES": GPUS[taken]}
            with hidden_state_server(pulled.server, GPUS[:taken]):
                subprocess.run(["bash", "-e", "-c", pulled.script], cwd=checkpoints, env=env, check=True)

    train()


train_drafter()
