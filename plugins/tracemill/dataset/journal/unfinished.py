"""Replies that are still being generated, stored stretch by stretch so that an interruption doesn't cost them.

work/unfinished/<run>/<chunk>/<attempt>/<n>.seg    what an attempt's replies grew by in a few seconds
work/unfinished/kept/<sha256>.seg                  what earlier runs have left

Each stretch names the one before, and the first names the request and its prompt's ids. So stretches of two attempts at
one request can branch but never mix, and a missing file only shortens a reply.
"""

import hashlib
import logging
import uuid
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain, pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tracemill.dataset.journal.files import as_segment, decode_segment
from tracemill.dataset.records import STRETCHES, Generation
from tracemill.digest import digest
from tracemill.model.messages import Ids
from tracemill.storage import Missing, Storage
from tracemill.storage.tables import id_lists, ids_in, values

log = logging.getLogger(__name__)

ROOT = "work/unfinished"
_KEPT = f"{ROOT}/kept"
_NO_IDS = np.empty(0, np.int32)


class Stretch(msgspec.Struct, frozen=True, gc=False):
    conversation: str
    key: str
    continues: str  # the record that the reply extends, or ""
    after: str  # the link of the stretch before it
    link: str  # its own name
    session: str
    ids: Ids  # none, to void the stretch with this link


class UnfinishedReply:
    """The ids that one request has been given so far. The event loop adds to it, while the writer's thread saves it."""

    def __init__(
        self, conversation: str, key: str, continues: str, prompt: Ids, stored: Sequence[Stretch] = ()
    ) -> None:
        self._conversation = conversation
        self._key = key
        self._continues = continues
        self._prompt = prompt
        self._ids = array("i")
        self._session_starts: list[tuple[str, int]] = []  # each session, and where its ids begin
        begun = _longest_chain(stored, self._root) if stored else []
        for stretch in begun:
            self.add(stretch.session, stretch.ids)
        self._links = [stretch.link for stretch in begun]
        self._saved_tokens = self.tokens
        self.last_stored_tokens = len(begun[-1].ids) if begun else 0
        self.void = False  # set it to have the stored ids withdrawn

    @property
    def _root(self) -> str:
        """What the first stretch comes after."""
        return digest((self._key, self._continues), hashlib.sha256(self._prompt.tobytes()).hexdigest())

    @property
    def tokens(self) -> int:
        return len(self._ids)

    @property
    def ids(self) -> Ids:
        return np.frombuffer(self._ids[:], np.int32)

    @property
    def sessions(self) -> list[str]:
        return [session for session, _ in self._session_starts]

    def add(self, session: str, ids: Ids) -> None:
        is_same_session = bool(self._session_starts) and self._session_starts[-1][0] == session
        if len(ids) and not is_same_session:
            self._session_starts.append((session, self.tokens))
        self._ids.frombytes(ids.tobytes())

    def note_pause(self) -> None:
        """An interruption is taken to cost half of the last stretch. A pause costs nothing, so that gets one id."""
        if self._session_starts:
            self._session_starts.append((self._session_starts[-1][0], self.tokens - 1))

    def unsaved(self) -> list[Stretch]:
        """What storage has to be told since the last call."""
        if self.void:
            # Voiding the first stretch cuts off all that come after it.
            first = self._links[:1]
            self._links = []
            return [self._stretch(after="", link=link, session="", ids=_NO_IDS) for link in first]
        tokens = self.tokens  # read once, since the event loop goes on adding
        stretches = []
        for (session, start), (_, end) in pairwise([*self._session_starts, ("", tokens)]):
            ids = self._ids[max(start, self._saved_tokens) : min(end, tokens)]
            if ids:
                after = self._links[-1] if self._links else self._root
                link = uuid.uuid4().hex
                self._links.append(link)
                stretches.append(
                    self._stretch(after=after, link=link, session=session, ids=np.frombuffer(ids, np.int32))
                )
        self._saved_tokens = tokens
        return stretches

    def _stretch(self, *, after: str, link: str, session: str, ids: Ids) -> Stretch:
        return Stretch(self._conversation, self._key, self._continues, after=after, link=link, session=session, ids=ids)


def encode_stretches(stretches: Sequence[Stretch]) -> bytes:
    columns: dict[str, Any] = {name: [getattr(stretch, name) for stretch in stretches] for name in STRETCHES.names}
    return as_segment(pa.table(columns | {"ids": id_lists(columns["ids"], np.int32)}, STRETCHES))


def chunk_folder(run_id: str, chunk: int) -> str:
    return f"{ROOT}/{run_id}/{chunk:05d}"


def for_chunk(
    storage: Storage, run_id: str, chunk: int, conversations: Collection[str], retired: set[str]
) -> dict[str, list[Stretch]]:
    """The stretches that a chunk may go on from, by key. Its run's other chunks have other conversations."""
    folders = [chunk_folder(run_id, chunk), *(f"{ROOT}/{name}" for name in storage.folders(ROOT) if name != run_id)]
    keys = [key for folder in folders for key in storage.list(folder)]
    return _by_key(_read(storage, keys, lambda p: p.conversation in conversations and p.session not in retired))


def tidy(storage: Storage, lookup: Callable[[str], Sequence[Generation]], retired: set[str]) -> dict[str, int]:
    """Put the stretches that are still of use into one file. Returns the tokens of each key's unfinished reply.

    Safe beside a writer: the new file comes first, and only files that went into it are deleted.
    """

    @cache
    def finished(key: str, continues: str) -> bool:
        return any(record.output_tokens and (record.continues or "") == continues for record in lookup(key))

    stretches = _keep_only(storage, lambda p: p.session not in retired and not finished(p.key, p.continues))
    tokens = {}
    for key, own in _by_key(stretches).items():
        roots = {stretch.after for stretch in own} - {stretch.link for stretch in own}
        tokens[key] = max(sum(len(stretch.ids) for stretch in _longest_chain(own, root)) for root in roots)
    return tokens


def sessions(storage: Storage) -> set[str]:
    """The sessions that have made ids of any unfinished reply."""
    return {
        stretch.session for stretch in _read(storage, list(storage.list(ROOT)), lambda stretch: len(stretch.ids) > 0)
    }


def kept_conversations(storage: Storage) -> set[str]:
    """Those in which earlier runs have left a reply unfinished, as `tidy` has found."""
    return {stretch.conversation for stretch in _read(storage, list(storage.list(_KEPT)), lambda stretch: True)}


def keep_only(storage: Storage, conversations: Collection[str]) -> None:
    _keep_only(storage, lambda stretch: stretch.conversation in conversations)


def _keep_only(storage: Storage, wanted: Callable[[Stretch], bool]) -> list[Stretch]:
    """Replace all files with one that has the wanted stretches, and return those."""
    keys = list(storage.list(ROOT))
    stretches = _read(storage, keys, wanted)
    kept = None
    if stretches:
        data = encode_stretches(sorted(stretches, key=lambda stretch: (stretch.key, stretch.link, stretch.after)))
        kept = f"{_KEPT}/{hashlib.sha256(data).hexdigest()}.seg"
        if kept not in keys:
            storage.put(kept, data)
    if replaced := [key for key in keys if key != kept]:
        storage.delete(replaced)
    return stretches


def _longest_chain(stretches: Sequence[Stretch], root: str) -> list[Stretch]:
    """Of the chains of stretches that begin after `root`, the one with the most ids."""
    void = {stretch.link for stretch in stretches if not len(stretch.ids)}
    following = defaultdict(list)
    for stretch in stretches:
        if stretch.link not in void:
            following[stretch.after].append(stretch)
    longest: list[Stretch] = []
    most_tokens = 0
    paths: list[tuple[int, list[Stretch]]] = [(0, [])]
    while paths:
        tokens, path = paths.pop()
        if tokens > most_tokens:
            longest = path
            most_tokens = tokens
        end = path[-1].link if path else root
        paths += [(tokens + len(stretch.ids), [*path, stretch]) for stretch in following[end]]
    return longest


def _by_key(stretches: Iterable[Stretch]) -> dict[str, list[Stretch]]:
    found = defaultdict(list)
    for stretch in stretches:
        found[stretch.key].append(stretch)
    return dict(found)


def _read(storage: Storage, keys: Sequence[str], wanted: Callable[[Stretch], bool]) -> list[Stretch]:
    def fetch(key: str) -> list[Stretch]:
        try:
            table = decode_segment(storage.get(key), f"{storage.uri}/{key}")
        except Missing:  # another process has just tidied it away
            return []
        if table is None:
            log.warning("%s/%s fails its checksum. Its tokens will be generated again.", storage.uri, key)
            return []
        return list(map(Stretch, *(values(table[name]) for name in STRETCHES.names[:-1]), ids_in(table["ids"])))

    found = {}
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, len(keys), 64):  # so that what is not wanted doesn't pile up
            for stretch in filter(wanted, chain.from_iterable(pool.map(fetch, keys[start : start + 64]))):
                found[stretch.link, stretch.after] = msgspec.structs.replace(stretch, ids=stretch.ids.copy())
    return list(found.values())
