"""Users' own checks and graders: functions that are given a Candidate."""

import hashlib
import importlib
import inspect
import runpy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracemill.errors import FatalError, UsageError
from tracemill.model.digest import digest
from tracemill.recipe.judging import UserFunction


@dataclass(frozen=True)
class Candidate:
    """One reply that stopped by itself."""

    messages: list[dict[str, Any]]  # what the model was shown
    reasoning: str
    content: str
    tool_calls: list[dict[str, Any]]
    prompt_ids: list[int]
    output_ids: list[int]
    source: str = ""
    source_id: str = ""
    sample: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)  # the source's keep_columns
    reference: str | None = None


@dataclass(frozen=True)
class Loaded:
    title: str
    function: Callable[[Candidate], Any]
    code: str  # a digest of its module and of what it depends on, so that an edit judges stored replies again

    def __call__(self, candidate: Candidate) -> Any:
        try:
            return self.function(candidate)
        except Exception as error:
            raise FatalError(
                f"{self.title} raised {type(error).__name__}: {error}. That was on row {candidate.source_id} of "
                f"{candidate.source}. Mend it and run again; every generation is kept."
            ) from error


def load_function(given: UserFunction, key: str, title: str) -> Loaded:
    """`key` is its place in the recipe."""
    place, _, attribute = given.function.rpartition(":")
    read = [_contents(Path(path), key) for path in given.depends_on]
    try:
        if place.endswith(".py"):
            source = hashlib.sha256(Path(place).read_bytes()).hexdigest()
            namespace = runpy.run_path(place)
        else:
            module, source = importlib.import_module(place), ""
            namespace = vars(module)
            with suppress(OSError, TypeError):
                source = inspect.getsource(module)
    except Exception as error:
        raise UsageError(f"{key}: cannot load {place} ({type(error).__name__}: {error}).") from None
    if not callable(namespace.get(attribute)):
        raise UsageError(f"{key}: {place} has no function {attribute}.")
    return Loaded(title, namespace[attribute], digest(attribute, source, read, given.revision))


def _contents(root: Path, key: str) -> dict[str, str]:
    below = (path for path in sorted(root.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    hashes = {}
    try:
        for path in below if root.is_dir() else [root]:
            with path.open("rb") as file:
                hashes[str(path.relative_to(root))] = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(
            f"{key}.depends_on: cannot read {error.filename} ({error.strerror}). Name files or folders that every "
            "worker has."
        ) from None
    return hashes
