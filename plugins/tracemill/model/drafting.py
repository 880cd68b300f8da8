"""The drafter that a run generates with, known by its content and frozen with the run's settings."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from tracemill.digest import digest
from tracemill.errors import FatalError, UsageError
from tracemill.model import files
from tracemill.model.drafter import Drafter, read_drafter
from tracemill.model.weight_files import WeightFile, sampled


class DrafterSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    path: str  # a Hub id, or a folder of the worker's with its links followed
    commit: str | None
    flags: dict[str, Any]  # that SGLang needs for it, other than its path
    config: dict[str, Any]  # as SGLang gets it
    files: list[WeightFile]  # all that SGLang gets
    kv_layers: int  # fewer than its config has, where that is a copy of the target's

    @property
    def id(self) -> str:
        return digest(self.files)[:12]


def describe_drafter(path: str, target_config: Mapping[str, Any], token: str | None) -> DrafterSpec:
    """Refuses one that SGLang would load wrongly. One on the Hub is downloaded."""
    commit = None
    if files.is_local(path):
        path = str(Path(path).resolve())  # a link such as `current` may be moved while the run lasts
    else:
        commit = files.resolve(path, None, token).commit
    drafter = read_drafter(_folder(path, commit, token), target_config)
    return DrafterSpec(
        path=path,
        commit=commit,
        flags={"speculative_algorithm": drafter.algorithm, **drafter.flags},
        config=dict(drafter.config),
        files=_listed(drafter),
        kv_layers=drafter.kv_layers,
    )


def contents_of(spec: DrafterSpec, target_config: Mapping[str, Any], token: str | None) -> Mapping[str, Path | bytes]:
    """The files that SGLang gets, by name. Raises if they are no longer those of the spec."""
    drafter = read_drafter(_folder(spec.path, spec.commit, token), target_config)
    if _listed(drafter) != spec.files:
        raise FatalError(f"The drafter in {spec.path} has changed since this run began. Start a new run.")
    return drafter.files


def _folder(path: str, commit: str | None, token: str | None) -> Path:
    if not files.is_local(path):
        return files.with_weights(path, commit, token)
    if not Path(path).is_dir():
        raise UsageError(
            f"The drafter's folder {path} does not exist here. It is a folder of the worker's, which tracemill copies "
            "to the server's host."
        )
    return Path(path)


def _listed(drafter: Drafter) -> list[WeightFile]:
    listed = []
    for name, content in sorted(drafter.files.items()):
        if isinstance(content, Path):
            listed.append(sampled(content, name))
        else:
            listed.append(WeightFile(name, len(content), hashlib.sha256(content).hexdigest()))
    return listed
