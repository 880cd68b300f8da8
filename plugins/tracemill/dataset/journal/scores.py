"""The replay proof's results, stored beside the records that they are about."""

import uuid

import msgspec

from tracemill.dataset.journal.files import ROOT
from tracemill.dataset.sessions import LEAST_TOLERANCE
from tracemill.dataset.storage import Storage, documents


class Replayed(msgspec.Struct, frozen=True):
    record: str
    tokens: int
    distance: float
    tolerance: float = LEAST_TOLERANCE  # as measured for the server that scored it

    def limit(self, given: float | None) -> float:
        """`given`: the recipe's tolerance, which overrules the measured one."""
        return given or self.tolerance


class _Replays(msgspec.Struct):
    results: list[Replayed]


def save_replays(storage: Storage, folder: str, results: list[Replayed]) -> None:
    documents.write(storage, f"{folder}/replay-{uuid.uuid4().hex[:12]}.json", _Replays(results))


def read_replays(storage: Storage, below: str = ROOT) -> list[Replayed]:
    keys = [key for key in storage.list(below) if key.endswith(".json")]
    return [result for replays in documents.read_all(storage, keys, _Replays) for result in replays.results]
