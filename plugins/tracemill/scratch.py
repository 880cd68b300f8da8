"""Temporary files and folders that don't outlive `kill -9` for long.

Each is locked by the process that uses it. The kernel drops that lock however the process ends, so any other can tell
what is abandoned, and remove it.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from tracemill.errors import TracemillError

_FILE = re.compile(r"\.\w{8,32}\.tmp")
_FOLDER_LOCK = "in-use"


def lock(file: IO[bytes]) -> None:
    """Mark the file as in use, until it is closed."""
    with suppress(OSError):  # a file system without locks, where `abandoned` is never true either
        fcntl.flock(file, fcntl.LOCK_SH)


def abandoned(path: Path) -> bool:
    """Whether the file exists, and no living process has locked it."""
    with suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stat = os.fstat(file.fileno())
        return stat.st_size > 0 or time.time() - stat.st_mtime > 60  # else its maker may be about to lock it
    return False


@contextmanager
def file_in(folder: Path) -> Iterator[BinaryIO]:
    """A hidden file, which is removed at the end unless it has been renamed."""
    path = folder / f".{uuid.uuid4().hex}.tmp"
    try:
        with path.open("w+b") as file:
            lock(file)
            yield file
    finally:
        with suppress(OSError):
            path.unlink()


@contextmanager
def folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder: by default under TMPDIR, and else hidden in `parent`."""
    sweep_folders(parent)
    with (
        tempfile.TemporaryDirectory(prefix=_folder_prefix(parent), dir=parent) as outer,
        Path(outer, _FOLDER_LOCK).open("w+b", buffering=0) as file,
    ):
        lock(file)
        file.write(b"\n")
        inner = Path(outer, "files")
        inner.mkdir()
        try:
            yield inner
        finally:  # before the lock's file, without which no sweep would find what a kill leaves
            shutil.rmtree(inner, ignore_errors=True)


@contextmanager
def file_to_fill() -> Iterator[Path]:
    """An empty file under TMPDIR, for something too large to hold in memory."""
    try:
        with folder() as parent:
            path = parent / "file"
            path.touch()
            yield path
    except OSError as error:
        raise TracemillError(
            f"Cannot write to {tempfile.gettempdir()}: {error.strerror or error}. Free some space, or set TMPDIR."
        ) from None


def _folder_prefix(parent: Path | None) -> str:
    return ".tracemill-scratch-" if parent else "tracemill-scratch-"


def sweep_folders(parent: Path | None = None) -> None:
    for path in (parent or Path(tempfile.gettempdir())).glob(f"{_folder_prefix(parent)}*"):
        if abandoned(path / _FOLDER_LOCK):
            shutil.rmtree(path, ignore_errors=True)


def sweep_files(root: Path) -> None:
    for parent, _, names in os.walk(root):
        for name in names:
            path = Path(parent, name)
            if _FILE.fullmatch(name) and abandoned(path):
                with suppress(OSError):
                    path.unlink()
