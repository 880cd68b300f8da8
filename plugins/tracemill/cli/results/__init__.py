"""What `check`, `run` and `status` find. A command prints it or encodes it, and its Python function returns it."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from tracemill.cli.terminal import as_text


@dataclasses.dataclass(frozen=True, repr=False)
class Result(ABC):
    """docs/python.md lists each result's fields. Those that begin with an underscore are only for printing."""

    @abstractmethod
    def print(self) -> None: ...

    def as_dict(self) -> dict[str, Any]:
        """The fields as JSON values."""
        names = [field.name for field in dataclasses.fields(self) if not field.name.startswith("_")]
        return {name: msgspec.to_builtins(getattr(self, name)) for name in names}

    def __repr__(self) -> str:
        return as_text(self.print)
