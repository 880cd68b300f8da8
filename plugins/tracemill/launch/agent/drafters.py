"""This host's copies of drafters, as SGLang loads them. A worker sends their files in pieces."""

from __future__ import annotations

import shutil
import time
from contextlib import suppress
from pathlib import Path

from tracemill import home

_UNUSED_SECONDS = 30 * 86400
_ABANDONED_SECONDS = 86400


def open_copy(drafter: str) -> tuple[str, list[str]]:
    """The folder of the copy with this id, and the files that are whole in it. Copies that nobody uses are removed."""
    folder = _folder(drafter)
    folder.touch()
    for other in folder.parent.iterdir():
        with suppress(OSError):  # another task was quicker
            if _age(other) > _UNUSED_SECONDS:
                shutil.rmtree(other)
    for part in folder.glob(".*"):
        with suppress(OSError):
            if _age(part) > _ABANDONED_SECONDS:
                part.unlink()
    return str(folder), [file.name for file in folder.glob("[!.]*")]


def add_piece(drafter: str, part: str, offset: int, data: bytes) -> None:
    """`part` is the sender's own name for a file on its way, since several tasks may send the same file at once."""
    path = _folder(drafter) / f".{part}"
    with path.open("r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(data)


def finish_file(drafter: str, part: str, name: str) -> None:
    folder = _folder(drafter)
    (folder / f".{part}").replace(folder / name)


def _folder(drafter: str) -> Path:
    return home.folder("models", "drafters", drafter)


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime
