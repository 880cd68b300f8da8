"""Get the weights onto this host before the server starts, so that no GPU waits for a download."""

import json
import logging
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from tracemill.errors import FatalError, TracemillError
from tracemill.model import files
from tracemill.model.spec import ModelSpec
from tracemill.servers.host import processes

log = logging.getLogger(__name__)

_SPARE_BYTES = 1 << 30
_REPORT_SECONDS = 15


def weights_folder(model: ModelSpec, model_path: str | None, hub_token: str | None, stop: threading.Event) -> Path:
    path = model_path or model.path
    if not files.is_local(path):
        return _from_hub(model, hub_token, stop)
    present = files.local_weights(Path(path))
    if not present:
        raise FatalError(f"{path} holds no weights on this host. Check model.path and server.launch.model_path.")
    same = len(present) == len(model.weights) and all(map(files.WeightFile.matches, model.weights, present))
    if model.weights and not same:
        raise FatalError(f"The weights in {path} are not those this run began with. Start a new run.")
    return Path(path)


def _from_hub(model: ModelSpec, token: str | None, stop: threading.Event) -> Path:
    snapshot = files.small_files(model.path, model.commit, token)
    # An interrupted download goes on with the files that are not whole yet.
    missing = [file for file in model.weights if not (snapshot / file.name).exists()]
    if not missing:
        return snapshot
    blobs = snapshot.parents[1] / "blobs"

    def fetched() -> int:
        return sum(part.stat().st_size for file in missing for part in blobs.glob(f"{file.hash}*"))

    total, free = sum(file.size for file in missing), shutil.disk_usage(snapshot).free
    if total + _SPARE_BYTES > free:
        raise FatalError(
            f"{model.path} needs {total / 1e9:.1f} GB more in {snapshot.parents[2]}, which has "
            f"{free / 1e9:.1f} GB free. Free some space, move HF_HOME, or set server.launch.model_path to a copy."
        )
    log.info("Downloading %s (%.1f GB)", model.path, total / 1e9)
    reported = time.monotonic()

    def report() -> None:
        nonlocal reported
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            with suppress(FileNotFoundError):  # a part has just been renamed
                log.info("Downloading %s: %.1f of %.1f GB", model.path, fetched() / 1e9, total / 1e9)

    # In a process of its own, since the Hub client can't be interrupted.
    order = json.dumps([model.path, model.commit, [file.name for file in missing], token])
    download = processes.run([sys.executable, "-P", "-m", __name__], stop, given=order, meanwhile=report)
    if download.returncode:
        raise TracemillError(download.stdout.strip() or f"The download of {model.path} was interrupted.")
    return snapshot


if __name__ == "__main__":
    try:
        files.download(*json.load(sys.stdin))
    except TracemillError as error:
        print(error)
        sys.exit(1)
