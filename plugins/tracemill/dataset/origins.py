"""Which source row each conversation came from, so that `forget` can find a row under all settings that it has had.

A conversation's id changes with the recipe, and a row's number changes with its file. These marks don't:

row    a digest of all the row's cells. It survives any change of the recipe.
gist   a digest of what the row itself says: with its own system prompt, without the template's words, and whatever
       the case and spacing. It survives an edit of other cells, and is the same in a copy in another source.
texts  a digest of each user's turn, or of each cell that a turn is joined from. They find a copy inside a larger row.

`work/origins/` has them for every prompt that a run has ever selected, or an import has answered.
"""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

import jinja2
import msgspec
import numpy as np
import pyarrow as pa
from jinja2 import nodes
from numpy.typing import NDArray

from tracemill.dataset.keys import conversation_id
from tracemill.dataset.records import ORIGINS, FollowUp, Script, Trace
from tracemill.digest import digest
from tracemill.model.messages import Message, Tools
from tracemill.storage import Storage
from tracemill.storage.tables import among, read_table, store_table, values, without

_FOLDER = "work/origins"
_FOLLOW_UPS_OR_ARGUMENTS = re.compile('"(follow_ups|arguments)":')
_MOST_FILES = 64  # beyond which the smaller half are joined
_TELLING_BYTES = 20  # a shorter text beside others is taken for a label or a greeting


def row_mark(cells: Mapping[str, object]) -> int:
    """Stored takedowns hold it, so its result must never change."""
    text = ascii([(name, cells[name]) for name in sorted(cells) if cells[name] is not None])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def gist(said: Sequence[Message], tools: Tools, template_words: Sequence[str]) -> int:
    """Stored takedowns hold it, so its result must never change."""
    parts = [(message.role, folded(message.content), message.tool_calls) for message in said]
    if template_words:
        last = max(at for at, message in enumerate(said) if message.role == "user")
        parts[last] = ("user", without_template(parts[last][1], template_words), ())
    return _hash(digest(sorted(parts, key=lambda part: part[0] != "system"), tools))


def text_marks(said: Sequence[Message], cells: Iterable[str]) -> list[int]:
    """Longest first. `cells`: what the last user's turn may be joined from.

    Stored takedowns hold these marks, so a text's mark must never change.
    """
    *earlier, last = (folded(message.content) for message in said if message.role == "user")
    parts = [cell for cell in map(folded, cells) if cell and cell in last] or [last]
    texts = sorted({*earlier, *parts}, key=lambda text: (-len(text), text))
    telling = [text for text in texts if len(text.encode()) >= _TELLING_BYTES]
    if not telling and len(said) == 1:
        telling = texts[:1]
    return [_hash(digest(text)) for text in telling]


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def template_words(template: str | None) -> list[str]:
    """The stretches of text that a template prints for every row."""
    try:
        body = jinja2.Environment().parse(template or "").body
    except jinja2.TemplateSyntaxError:  # staging reports that
        return []
    printed = [node for node in body if isinstance(node, nodes.Output)]
    texts = [part.data for node in printed for part in node.nodes if isinstance(part, nodes.TemplateData)]
    return list(filter(None, map(folded, texts)))


def without_template(text: str, words: Sequence[str]) -> str:
    """A `folded` text without the stretches that `template_words` has found."""
    return " ".join(" ".join(between(words, text)).split())


def between(words: Sequence[str], text: str) -> list[str]:
    """The parts of a `folded` text that lie between a template's words."""
    if words and text.endswith(words[-1]):
        text = text.removesuffix(words[-1])
        words = words[:-1]
    kept = []
    for stretch in words:
        if stretch in text:
            before, _, text = text.partition(stretch)
            kept.append(before)
    return [*kept, text]


def turn_marks(script: Script) -> list[int]:
    """A mark for each reply. Conversations that have a mark in common share that reply."""
    marks = [conversation_id(Script(script.opening, (), script.tools))]
    for follow_up in script.follow_ups:
        marks.append(digest(marks[-1], [(message.role, message.content) for message in follow_up.messages]))
    return list(map(_hash, marks))


def script_of(trace: Trace) -> Script:
    """The script as far as a record shows it. Only a later turn has the model's own replies among its messages."""
    if trace.generation.parent is None:
        return Script(trace.messages, (), trace.tools)
    runs = groupby(trace.messages, lambda message: message.role == "assistant")
    opening, *later = (tuple(run) for is_reply, run in runs if not is_reply)
    return Script(opening, tuple(map(FollowUp, later)), trace.tools)


def note_origins(storage: Storage, selection: Iterable[str]) -> None:
    """Store the origins of the selected prompts, unless they are stored already."""
    files = storage.list(_FOLDER)
    known = np.concatenate([np.empty(0, np.uint64), *(read_table(storage, key, ["link"])["link"] for key in files)])
    for key in selection:
        marks = read_table(storage, key, ["source", "exact", "row"])
        is_new = ~among(_links(marks), known)
        if is_new.any():
            store_origins(storage, read_table(storage, key).filter(is_new))
    if len(files) > _MOST_FILES:
        small = sorted(files, key=lambda key: files[key].size)[: _MOST_FILES // 2]
        store_table(storage, _FOLDER, pa.concat_tables(read_table(storage, key) for key in small))
        storage.delete(small)


def read_origins(storage: Storage) -> Iterator[pa.Table]:
    return (read_table(storage, key) for key in storage.list(_FOLDER))


def remove_origins(storage: Storage, conversations: Collection[str]) -> None:
    for key in storage.list(_FOLDER):
        table = read_table(storage, key)
        rest = without(table, "conversation", conversations)
        if len(rest) < len(table):
            if len(rest):
                store_table(storage, _FOLDER, rest)
            storage.delete([key])


def store_origins(storage: Storage, prompts: pa.Table) -> None:
    """`prompts`: rows of one staged file."""
    # The only mark of a script with one turn and no arguments is its `exact` hash, so it need not be decoded.
    turns = [
        turn_marks(msgspec.json.decode(script, type=Script)) if _FOLLOW_UPS_OR_ARGUMENTS.search(script) else [only]
        for script, only in zip(values(prompts["script"]), values(prompts["exact"]), strict=True)
    ]
    columns = [prompts[name] for name in ("source", "source_id", "id", "row", "gist", "texts")]
    store_table(storage, _FOLDER, pa.table([*columns, turns, _links(prompts)], schema=ORIGINS))


def _links(prompts: pa.Table) -> NDArray[np.uint64]:
    source = np.uint64(_hash(digest(prompts["source"][0].as_py())))  # a file holds the prompts of one source
    links: NDArray[np.uint64] = prompts["exact"].to_numpy() ^ prompts["row"].to_numpy() ^ source
    return links


def _hash(digest_: str) -> int:
    return int(digest_[:16], 16)
