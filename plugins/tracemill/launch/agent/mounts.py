"""Which of this host's files a container sees. Each is at the same path as on the host, unless a recipe moves it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tracemill.errors import FatalError

CERTIFICATES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")
_CACHE_VARIABLE = re.compile(r"HOME|HF_HOME|\w+_CACHE(_DIR)?")
_MOST_LINKS = 40  # in a row, as in Linux


class Mount(NamedTuple):
    source: Path
    target: Path
    writable: bool

    def __str__(self) -> str:
        """As all four engines take it."""
        for path in (self.source, self.target):
            if re.search(r"[:,]", str(path)):
                raise FatalError(f"{path} can't be mounted in a container, since it has a colon or a comma. Rename it.")
        return f"{self.source}:{self.target}:{'rw' if self.writable else 'ro'}"


def of_recipe(written: Iterable[str]) -> list[Mount]:
    """Each is written as SOURCE[:TARGET][:ro]."""
    mounts = []
    for text in written:
        source, _, target = text.removesuffix(":ro").partition(":")
        path = Path(source).expanduser()
        if not path.exists():  # Docker would make it, as root
            raise FatalError(f"{path} does not exist on this host. Check server.launch.mounts.")
        mounts.append(Mount(path.resolve(), Path(target or path), writable=not text.endswith(":ro")))
    return mounts


def needed(given: list[Mount], arguments: Sequence[str], env: Mapping[str, str]) -> list[Mount]:
    """The given mounts, the caches that the variables name, and to read, whatever the arguments name."""
    mounts = list(given)
    for name, value in sorted(env.items(), key=lambda variable: variable[1]):  # a folder before those in it
        if _CACHE_VARIABLE.fullmatch(name) and value.startswith("/"):
            with suppress(OSError):
                Path(value).mkdir(parents=True, exist_ok=True)
            _add(mounts, value, writable=True)
    for word in [*arguments, *(env.get(name, "") for name in CERTIFICATES)]:
        for path in (word, word.partition("=")[2], *re.findall(r'"(/[^"]+)"', word)):  # the last are in JSON
            _add(mounts, path, writable=False)
    return sorted(mounts, key=lambda mount: mount.target)


def _add(mounts: list[Mount], text: str, writable: bool) -> None:
    if not (text.startswith("/") and text.strip("/") and os.path.exists(text)):  # noqa: PTH110  It never raises.
        return
    path = Path(os.path.normpath(text))
    inside = _reach(mounts, path, path.resolve(), writable)
    with suppress(OSError):  # it is a file, or closed to this account
        for entry in path.iterdir():  # a model's files are often links, as in a Hugging Face cache
            if entry.is_symlink() and entry.exists():
                _reach(mounts, inside / entry.name, entry.resolve(), writable)


def _reach(mounts: list[Mount], path: Path, real: Path, writable: bool) -> Path:
    """Follow a path as the container would, and mount the real file where it leaves the mounts. Returns its end."""
    for _ in range(_MOST_LINKS):
        around = [mount for mount in mounts if path.is_relative_to(mount.target)]
        if not around:
            mounts.append(Mount(real, path, writable))
            break
        mount = max(around, key=lambda mount: mount.target)
        steps = path.relative_to(mount.target).parts
        links = [count for count in range(1, len(steps) + 1) if mount.source.joinpath(*steps[:count]).is_symlink()]
        if not links:
            break
        before, after = steps[: links[0]], steps[links[0] :]
        leads_to = mount.source.joinpath(*before).readlink()
        path = Path(os.path.normpath(mount.target.joinpath(*before[:-1], leads_to, *after)))
    return path
