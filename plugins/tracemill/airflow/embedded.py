"""An Airflow of tracemill's own, on SQLite under TRACEMILL_HOME, for `demo` and `up`."""

import logging
import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from tracemill import home
from tracemill.errors import FatalError

log = logging.getLogger(__name__)


def shipped_dags() -> Path:
    package = Path(__file__).parents[1]
    return package / "dags" if (package / "dags").is_dir() else package.parents[1] / "dags"  # wheel, or checkout


def environment(dags: Path) -> dict[str, str]:
    """Settings for the user's own Airflow are left out, so that this one can't touch its database."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW__", "AIRFLOW_CONFIG"))}
    return kept | {
        "TRACEMILL_HOME": str(home.home()),
        "AIRFLOW_HOME": str(home.folder("airflow")),
        # On a busy machine one part can hold SQLite's lock for longer than the 5 s that the others would wait.
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home.folder('airflow') / 'airflow.db'}?timeout=60",
        "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
    }


def output_log() -> Path:
    return home.folder("airflow") / "embedded.log"


def migrate(env: dict[str, str]) -> None:
    folder = home.folder("airflow")
    done = folder / f"migrated-{version('apache-airflow')}"
    with FileLock(folder / ".lock"), output_log().open("ab") as output:
        if done.exists() and (folder / "airflow.db").exists():
            return
        log.info("Setting up Airflow's database (once)")
        if subprocess.call([sys.executable, "-m", "airflow", "db", "migrate"], env=env, stdout=output, stderr=output):
            raise FatalError(f"Airflow's database could not be set up. See {output_log()}.")
        done.touch()


def run_dag(dags: Path, dag_id: str) -> None:
    """Run a DAG to its end. tracemill's messages are logged here, and Airflow's go to a file."""
    env = environment(dags)
    output_log().write_bytes(b"")
    migrate(env)
    log.info("Running the DAG %s; Airflow's own log is %s", dag_id, output_log())
    reading, writing = os.pipe()
    with output_log().open("ab") as output, os.fdopen(reading) as messages:
        command = [sys.executable, "-P", "-m", __name__, dag_id, str(writing)]
        child = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[writing],
            process_group=0,
        )
        os.close(writing)
        try:
            for message in messages:
                log.info("%s", message.rstrip("\n"))
        except KeyboardInterrupt:
            child.send_signal(signal.SIGTERM)  # the task stores what it has finished, as under a scheduler
            try:
                child.wait(3)
            except subprocess.TimeoutExpired:
                child.kill()
            raise
    if child.wait():
        raise FatalError(f"The DAG {dag_id} failed. Airflow's full log is {output_log()}.")


def _run_in_this_process(dag_id: str, descriptor: int) -> bool:
    from airflow.dag_processing.dagbag import DagBag

    os.set_inheritable(descriptor, False)
    messages = logging.getLogger("tracemill")
    messages.addHandler(logging.StreamHandler(os.fdopen(descriptor, "w")))
    messages.setLevel(logging.INFO)
    return bool(DagBag(os.environ["AIRFLOW__CORE__DAGS_FOLDER"]).dags[dag_id].test().state == "success")


if __name__ == "__main__":
    sys.exit(0 if _run_in_this_process(sys.argv[1], int(sys.argv[2])) else 1)
