"""An example: train a drafter whenever the Qwen3-8B data set has a new latest version, and keep the best one.

It starts paused. Its worker, on the queue `gpu`, needs `vllm` on PATH, and `speculators` with its `python`.
docs/drafters.md has the rest.
"""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from airflow.sdk import Param, dag, task
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from tracemill.airflow import dataset_asset
from tracemill.airflow.operators import EvaluateOperator

# These two are no parameters: the schedule is fixed beforehand, and a recipe can name programs to run.
NAME = "qwen3-8b"
RECIPE = Path(__file__).parent / "recipes" / f"{NAME}.yaml"
PARAMS = {
    "drafter_type": Param("eagle3", enum=["eagle3", "dspark", "peagle", "dflash", "dflash2", "xpress", "mtp"]),
    "gpus": Param(
        ["0", "1"],
        type="array",
        items={"type": "string"},
        description="The target model takes the first ones, for the hidden states. The drafter takes the next.",
    ),
    "loading_seconds": Param(3600, type="integer", minimum=1, description="How long vLLM may take to start."),
    "rows": Param(64, type="integer", minimum=1, description="Prompts of each source to evaluate on."),
    "seconds": Param(30, type="number", minimum=0, description="How long each load is timed. 0 measures no speed."),
}
PORT = 8000  # speculators asks on this port


def health() -> int | None:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", PORT, timeout=10)
        connection.request("GET", "/health")
        return connection.getresponse().status
    return None


@contextmanager
def hidden_state_server(command: Sequence[str], gpus: Sequence[str], patience: float) -> Iterator[None]:
    if health():
        raise AirflowFailException(f"Another server has port {PORT}, and the trainer would ask that one. Stop it.")
    server = subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}, process_group=0)
    try:
        deadline = time.monotonic() + patience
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


def drafters(*below: str) -> Path:
    from tracemill.home import folder

    return folder("drafters", NAME, *below)


@dag(
    schedule=[dataset_asset(NAME)],
    params=PARAMS,
    is_paused_upon_creation=True,
    max_active_runs=1,
    default_args={"queue": "gpu"},
    doc_md=__doc__,
    tags=["tracemill", "example"],
)
def train_drafter() -> None:
    @task.short_circuit(multiple_outputs=True)
    def train(params: Any = None) -> dict[str, str]:
        """On the latest version. Returns nothing for a type that SGLang can't serve, which ends the run."""
        from tracemill import pull
        from tracemill.recipe import load_recipe

        recipe, gpus = load_recipe(RECIPE), params["gpus"]
        output = drafters(time.strftime("%Y%m%dT%H%M%S", time.gmtime()))
        with TemporaryDirectory(dir=output) as scratch:
            connection, kind = recipe.output.connection, params["drafter_type"]
            pulled = pull(recipe.uri, f"{scratch}/traces", "speculators", connection=connection, drafter=kind)
            if not pulled.server:
                raise AirflowFailException("This version doesn't tell how many layers its model has. Train by hand.")
            taken = pulled.server_gpus
            if len(gpus) <= taken:
                raise AirflowFailException(f"The target model takes {taken} GPUs and the drafter one. Add to gpus.")
            env = os.environ | {"CUDA_VISIBLE_DEVICES": gpus[taken]}
            with hidden_state_server(pulled.server, gpus[:taken], params["loading_seconds"]):
                # A task's standard input is a socket, at which bash would read ~/.bashrc and get another PATH.
                subprocess.run(["bash", "--norc", "-e", "-c", pulled.script], cwd=output, env=env, check=True)
        if pulled.why_not_served:
            print(f"The drafter is in {output}. {pulled.why_not_served}")
            return {}
        current = drafters() / "current"
        return {
            "checkpoint": str(output / pulled.checkpoint),
            "version": pulled.version,
            "current": str(current) if current.exists() else "",
        }

    @task
    def mark_current(evaluation: Any) -> None:
        if evaluation["rival"] and not evaluation["beats_rival"]:
            raise AirflowSkipException("It doesn't beat the current drafter, which stays.")
        link = drafters() / "next"
        link.unlink(missing_ok=True)
        link.symlink_to(evaluation["drafter"])
        link.replace(drafters() / "current")

    trained: Any = train()
    evaluate = EvaluateOperator(
        task_id="evaluate",
        recipe=str(RECIPE),
        drafter=trained["checkpoint"],
        against=trained["current"],
        version=trained["version"],
        rows="{{ params.rows }}",
        seconds="{{ params.seconds }}",
    )
    mark_current(evaluate.output)


train_drafter()
