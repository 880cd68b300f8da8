"""Local state: everything that belongs to this host rather than to a data set."""

from __future__ import annotations

import os
from pathlib import Path

from tracemill import scratch


def home() -> Path:
    return Path(os.environ.get("TRACEMILL_HOME") or "~/.tracemill").expanduser().absolute()


def folder(*parts: str) -> Path:
    """A folder under the home, made if it is missing."""
    path = home().joinpath(*parts)
    path.mkdir(parents=True, exist_ok=True)
    return path


def replace_file(path: Path, data: bytes) -> None:
    """Write so that a reader sees the old content or the new, never a part."""
    with scratch.file_in(path.parent) as file:
        file.write(data)
        file.flush()
        Path(file.name).replace(path)


def sweep() -> None:
    """Remove the temporary files that killed processes have left on this host."""
    scratch.sweep_folders()
    for name in ("servers", "sharing", "sessions", "spool", "downloads"):
        scratch.sweep_files(home() / name)
