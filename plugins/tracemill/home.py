"""Local state: everything that belongs to this host rather than to a data set. Only its owner can get at it."""

from __future__ import annotations

import logging
import os
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

from tracemill import scratch
from tracemill.errors import FatalError

log = logging.getLogger(__name__)

_DEFAULT = "~/.tracemill"
_STORAGE_FOLDERS = ("datasets", "spool")  # storage would make these itself, with the umask's modes
# All that any release has made. A home that holds nothing else is tracemill's alone.
_FOLDERS = (
    *_STORAGE_FOLDERS,
    *("agents", "airflow", "downloads", "drafters", "holds", "hosts", "images", "jobs", "keys"),
    *("loaded", "models", "outlines", "places", "runtimes", "servers", "sessions", "sharing"),
)
_FOR_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def home() -> Path:
    return Path(os.environ.get("TRACEMILL_HOME") or _DEFAULT).expanduser().absolute()


def folder(*parts: str) -> Path:
    """A folder under the home, made if it is missing, and closed to other accounts.

    The home is closed as a whole if it is tracemill's alone. Otherwise each of tracemill's folders in it is closed.
    """
    root = home()
    path = root.joinpath(*parts)
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_closed(root) and _is_ours_alone(root):
        _close(root)
    if not _is_closed(root):
        _close_folders_in(root, path)
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def replace_file(path: Path, data: bytes) -> None:
    """Write so that a reader sees the old content or the new, never a part. Only the owner can read the file."""
    with scratch.file_in(path.parent) as file:
        with suppress(OSError):  # a file system without modes, of which `folder` has warned
            os.fchmod(file.fileno(), 0o600)
        file.write(data)
        file.flush()
        Path(file.name).replace(path)


def sweep() -> None:
    """Remove the temporary files that killed processes have left on this host, and close the home."""
    scratch.sweep_folders()
    with suppress(OSError):  # whoever writes there gets the error
        folder()
    for name in ("servers", "sessions", "spool", "downloads"):
        scratch.sweep_files(home() / name)


def _is_own(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid()


def _is_closed(path: Path) -> bool:
    return _is_own(path) and not path.stat().st_mode & _FOR_OTHERS


def _is_public(root: Path) -> bool:
    """Whether the home is a folder like /tmp, in which any account may have taken a name first."""
    return bool(root.stat().st_mode & stat.S_ISVTX)


def _is_ours_alone(root: Path) -> bool:
    """Whether closing the home takes nothing from anyone but tracemill's files."""
    if not _is_own(root) or _is_public(root):
        return False
    with suppress(RuntimeError):  # in a container, an account may have no home folder
        if root.resolve() == Path.home().resolve():
            return False
        if root == Path(_DEFAULT).expanduser():
            return True
    return all(entry.name in _FOLDERS for entry in root.iterdir())


def _close_folders_in(root: Path, wanted: Path) -> None:
    """Close tracemill's folders in a home that has to stay open, and the folder there that leads to `wanted`."""
    needed = [path for path in (wanted, *wanted.parents) if path.parent == root and path != root]
    for path in (*needed, *(root / name for name in _STORAGE_FOLDERS)):
        with suppress(OSError):  # whoever writes there gets the error
            path.mkdir(mode=0o700)
    for path in (*needed, *(root / name for name in _FOLDERS)):
        if not os.path.lexists(path):
            continue
        if path.lstat().st_uid != os.geteuid():
            shut_out = path in needed and not os.access(path, os.W_OK | os.X_OK)
            if shut_out or _is_public(root):
                raise FatalError(f"{path} belongs to another account. Set TRACEMILL_HOME to a folder of your own.")
        if path.is_symlink() or not path.is_dir():  # a link leads out of the home, to where the user sets the modes
            continue
        if _is_own(path) and not _is_closed(path):
            _close(path)
        if path.stat().st_mode & _FOR_OTHERS:
            _warn_once(path)


def _close(path: Path) -> None:
    with suppress(OSError):
        path.chmod(stat.S_IMODE(path.stat().st_mode) & ~_FOR_OTHERS)


@cache
def _warn_once(path: Path) -> None:
    log.warning(
        "Other accounts may read %s, and its mode can't be changed. Set TRACEMILL_HOME to a folder of your own.", path
    )
