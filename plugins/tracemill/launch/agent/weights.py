"""A model's files on this host. The weights are here before the server starts, so that no GPU waits for a download."""

from __future__ import annotations

import json
import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tracemill import home
from tracemill.errors import FatalError, TracemillError, UsageError
from tracemill.launch.agent import processes
from tracemill.launch.agent.environment import Interpreter
from tracemill.model.weight_files import SMALL_FILES, WeightFile, local_weights

log = logging.getLogger(__name__)

_SPARE_BYTES = 1 << 30
_MOST_SMALL_BYTES = 256 << 20
_REPORT_SECONDS = 15
_ABANDONED_SECONDS = 120  # a download that runs touches its marks every few seconds


@dataclass(frozen=True)
class HubModel:
    repo: str
    commit: str | None
    pointer: str  # the name of the file that says where its small files are
    small_files: list[str]
    token: str | None


def read_small_files(path: str) -> dict[str, bytes]:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise UsageError(
            f"The model folder {folder} does not exist there. With server.launch.ssh or slurm, model.path, "
            "model.tokenizer and server.launch.model_path name folders on that host."
        )
    files = {file for pattern in SMALL_FILES for file in folder.glob(pattern) if file.is_file()}
    if sum(file.stat().st_size for file in files) > _MOST_SMALL_BYTES:
        raise UsageError(
            f"The config, tokenizer and code in {folder} take over {_MOST_SMALL_BYTES >> 20} MB, which is the limit. "
            f"Move {max(files, key=lambda file: file.stat().st_size).name} out, if it is no part of the model."
        )
    return {file.name: file.read_bytes() for file in files}


def list_weights(path: str) -> list[WeightFile]:
    return local_weights(Path(path).expanduser())


def check_weights(path: str, expected: list[WeightFile]) -> str:
    """Refuse a folder that lacks the expected weights. Returns its full path."""
    if not (present := list_weights(path)):
        raise FatalError(f"{path} holds no weights on this host. Check model.path and server.launch.model_path.")
    if expected and not (len(present) == len(expected) and all(map(WeightFile.matches, expected, present))):
        raise FatalError(f"The weights in {path} are not those this run began with. Start a new run.")
    return str(Path(path).expanduser())


def download(interpreter: Interpreter, model: HubModel, weights: list[WeightFile], stop: threading.Event) -> str:
    """Fetch what is missing of the model's small files and these weights. Returns their folder."""
    pointer = home.folder("models") / model.pointer
    mark = f"tracemill-{uuid.uuid4().hex[:8]}"
    if not (pointer.exists() and (snapshot := Path(pointer.read_text())).is_dir()):
        snapshot = _fetch(interpreter, model, model.small_files, mark, stop)
        home.replace_file(pointer, str(snapshot).encode())
    blobs = snapshot.parents[1] / "blobs"
    _remove_parts(blobs, mark)
    # An interrupted download goes on with the files that are not whole yet.
    missing = [file for file in weights if not (snapshot / file.name).exists()]
    if not missing:
        return str(snapshot)
    total = sum(file.size for file in missing)
    free = shutil.disk_usage(snapshot).free
    if total + _SPARE_BYTES > free:
        raise FatalError(
            f"{model.repo} needs {total / 1e9:.1f} GB more in {snapshot.parents[2]}, which has "
            f"{free / 1e9:.1f} GB free. Free some space, move HF_HOME, or set server.launch.model_path to a copy."
        )
    log.info("Downloading %s (%.1f GB)", model.repo, total / 1e9)
    reported = time.monotonic()

    def report() -> None:
        nonlocal reported
        if time.monotonic() - reported > _REPORT_SECONDS:
            reported = time.monotonic()
            with suppress(FileNotFoundError):  # a part has just been renamed
                fetched = sum(part.stat().st_size for file in missing for part in blobs.glob(f"{file.hash}*"))
                log.info("Downloading %s: %.1f of %.1f GB", model.repo, fetched / 1e9, total / 1e9)

    try:
        return str(_fetch(interpreter, model, [file.name for file in missing], mark, stop, report))
    finally:
        _remove_parts(blobs, mark)


def _remove_parts(blobs: Path, ended: str) -> None:
    """Remove what the download with this mark has left, and any other of ours that was killed.

    The Hub's client never goes on with a part. Parts without a mark are another program's, and may still be growing.
    """
    for mark in blobs.glob("*.incomplete.tracemill-*"):
        with suppress(OSError):
            if mark.suffix == f".{ended}" or time.time() - mark.stat().st_mtime > _ABANDONED_SECONDS:
                mark.with_suffix("").unlink(missing_ok=True)
                mark.unlink()


def _fetch(
    interpreter: Interpreter,
    model: HubModel,
    names: list[str],
    mark: str,
    stop: threading.Event,
    meanwhile: Callable[[], object] = lambda: None,
) -> Path:
    order = json.dumps([model.repo, model.commit, names, model.token, mark])
    env = interpreter.environment() | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    result = processes.run(interpreter.script("download.py"), stop, env=env, given=order, meanwhile=meanwhile)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "Error" in line.partition(":")[0]]
        why = errors[-1][:300] if errors else "the download was interrupted"
        raise TracemillError(
            f"Cannot fetch the model {model.repo} from the Hub: {why}. "
            "If this host can't reach the Hub, set server.launch.model_path to a copy there."
        )
    return Path(result.stdout.splitlines()[-1])
