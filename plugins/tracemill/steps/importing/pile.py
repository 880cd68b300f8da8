"""The replies of an import, in a database on this host's disk, so that their number costs no memory."""

import pickle
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from tracemill import scratch
from tracemill.dataset.records import Trace
from tracemill.errors import TracemillError
from tracemill.model.messages import Ids
from tracemill.sources.replies import ReplyText
from tracemill.sources.shapes.found import Call

_TABLES = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE fates (number INTEGER PRIMARY KEY, place, mark, reason, tokens);
    CREATE INDEX by_mark ON fates (mark);
    CREATE TABLE replies (number INTEGER PRIMARY KEY, reply);
    CREATE TABLE records (content UNIQUE, key, settings_key, trace);
    CREATE INDEX by_key ON records (key);
"""
_SHOWN_CHARS = 600
# Texts that were cut at one limit differ by less than this share and this many tokens, once tokenized again.
_SAME_SHARE, _SAME_TOKENS = 0.02, 8
_LOWEST_LIMIT = 64


class OldReply(NamedTuple):
    output: Ids | ReplyText
    prompt: Ids | None = None  # of an output that is ids
    is_retokenized: bool = True
    is_cut: bool | None = None  # of a text; None if nothing shows how it has ended
    tokens: int = 0  # of a text as its row has it
    counted: int | None = None  # its tokens, as the server has counted them
    sampling: dict[str, Any] = {}  # as far as its row tells
    equals_before: int = 0  # earlier draws in its file that have come out the same
    call: Call = Call()  # what the row of a text has asked of the chat template


class Left(NamedTuple):
    """The replies that are left for one reason."""

    reason: str
    replies: int
    first: str  # its file and row
    prompt: str  # the end of the first one's, if it matches none


class Pile:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute
        self._unmatched: set[str] = set()  # the reasons that stand until a prompt is found
        self._files_end = 0  # the last number of the files that have ended

    def add(self, place: str, mark: str, reply: OldReply, until_matched: str) -> None:
        """`mark` stands for its prompt. `until_matched` is why the reply is left if no prompt has that mark."""
        fate = (place, mark, until_matched, reply.tokens)
        number = self._run("INSERT INTO fates VALUES (NULL, ?, ?, ?, ?)", fate).lastrowid
        self._run("INSERT INTO replies VALUES (?, ?)", (number, pickle.dumps(reply)))
        self._unmatched.add(until_matched)

    def add_unusable(self, place: str, reason: str) -> None:
        self._run("INSERT INTO fates VALUES (NULL, ?, NULL, ?, 0)", (place, _storable(reason)))

    def end_file(self) -> None:
        """The old tool's limit may have cut the file's longest texts, so they count as cut unless their rows tell."""
        of_the_file = "FROM fates WHERE number > ?"
        longest, last = self._run(f"SELECT MAX(tokens), MAX(number) {of_the_file}", (self._files_end,)).fetchone()
        if longest >= _LOWEST_LIMIT:
            least = longest * (1 - _SAME_SHARE) - _SAME_TOKENS
            for (number,) in self._run(f"SELECT number {of_the_file} AND tokens >= ?", (self._files_end, least)):
                if (reply := self.reply(number)).is_cut is None:
                    cut = pickle.dumps(reply._replace(is_cut=True))
                    self._run("UPDATE replies SET reply = ? WHERE number = ?", (cut, number))
        self._files_end = last

    def waiting(self, marks: Sequence[str]) -> list[int]:
        """The numbers of the replies that have one of these marks and are not taken. Those of the first mark lead."""
        query = "SELECT number FROM fates WHERE mark = ? ORDER BY number"
        return [number for mark in marks for (number,) in self._run(query, (mark,))]

    def reply(self, number: int) -> OldReply:
        reply: OldReply = pickle.loads(self._run("SELECT reply FROM replies WHERE number = ?", (number,)).fetchone()[0])
        return reply

    def leave(self, number: int, reason: str) -> None:
        """Another prompt or sample may yet take it."""
        self._run("UPDATE fates SET reason = ? WHERE number = ?", (_storable(reason), number))

    def take(self, number: int, trace: Trace, settings_key: str) -> None:
        for table in ("fates", "replies"):
            self._run(f"DELETE FROM {table} WHERE number = ?", (number,))
        record = trace.generation
        row = (record.id[:16], record.key, settings_key, pickle.dumps(trace))
        self._run("INSERT INTO records VALUES (?, ?, ?, ?)", row)

    def has_taken(self, record_id: str) -> bool:
        """A record whose id begins like this one."""
        return self._run("SELECT 1 FROM records WHERE content = ?", (record_id[:16],)).fetchone() is not None

    def taken_under(self, key: str) -> list[Trace]:
        return [pickle.loads(trace) for (trace,) in self._run("SELECT trace FROM records WHERE key = ?", (key,))]

    def taken(self, settings_key: str) -> Iterator[Trace]:
        """In the order of their taking, so a turn comes after the one that it builds on."""
        found = self._run("SELECT trace FROM records WHERE settings_key = ? ORDER BY rowid", (settings_key,))
        return (pickle.loads(trace) for (trace,) in found)

    def unmatched(self) -> int:
        """How many replies no prompt has been found for."""
        query = "SELECT COUNT(*) FROM fates WHERE reason = ?"
        return sum(self._run(query, (reason,)).fetchone()[0] for reason in self._unmatched)

    def left(self, decode: Callable[[Ids], str]) -> list[Left]:
        query = "SELECT reason, COUNT(*), MIN(number), place FROM fates GROUP BY reason ORDER BY 2 DESC, 3"
        left = []
        for reason, count, number, place in self._run(query).fetchall():
            prompt = self.reply(number).prompt if reason in self._unmatched else None
            left.append(Left(reason, count, place, "" if prompt is None else decode(prompt)[-_SHOWN_CHARS:]))
        return left


@contextmanager
def pile_on_disk() -> Iterator[Pile]:
    try:
        with scratch.folder() as folder, closing(sqlite3.connect(folder / "pile")) as database:
            database.executescript(_TABLES)
            yield Pile(database)
    except sqlite3.OperationalError as error:
        where = tempfile.gettempdir()
        raise TracemillError(f"Cannot write to {where}: {error}. Free some space, or set TMPDIR.") from None


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()
