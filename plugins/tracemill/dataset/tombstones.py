"""What a data set must never hold again. Only digests are stored, and the names of sources."""

from collections.abc import Iterable

import msgspec

from tracemill.dataset.migrations.takedowns import has_forgotten_beginning
from tracemill.digest import digest
from tracemill.model.messages import Message
from tracemill.storage import Storage, documents

_FOLDER = "forgotten"


class Forgotten(msgspec.Struct):
    sources: set[str] = set()
    conversations: set[str] = set()
    rows: set[int] = set()  # `origins` explains these three
    gists: set[int] = set()
    texts: set[int] = set()
    requests: set[str] = set()  # so that one can be repeated, though nothing is left to match it
    beginnings: set[str] = set()  # only read, by `has_forgotten_beginning`

    def covers(self, conversation: str, row: int, gist: int, texts: list[int], *wordings: Iterable[Message]) -> bool:
        """`wordings`: the conversation with the recipe's system prompt, and with its own."""
        if conversation in self.conversations or row in self.rows or gist in self.gists:
            return True
        if not self.texts.isdisjoint(texts):
            return True
        return any(has_forgotten_beginning(said, self.beginnings) for said in wordings)

    @property
    def name(self) -> str:
        return digest([sorted(each) for each in msgspec.structs.astuple(self)])

    def add(self, other: "Forgotten") -> None:
        for ours, theirs in zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True):
            ours |= theirs


def read_forgotten(storage: Storage) -> Forgotten:
    """A file that is empty is refused as damaged, since passing over it could undo a takedown."""
    forgotten = Forgotten()
    for key in storage.list(_FOLDER):
        forgotten.add(documents.decode(storage.get(key), Forgotten, f"{storage.uri}/{key}"))
    return forgotten


def store_forgotten(storage: Storage, forgotten: Forgotten) -> None:
    """Store all takedowns as one file, in place of the files that were there."""
    earlier = storage.list(_FOLDER)
    key = f"{_FOLDER}/{forgotten.name}.json"
    documents.write_once(storage, key, forgotten)
    storage.delete(earlier.keys() - {key})
