"""From a source's files to its prompts, its rejected rows, and an account of both."""

import logging
import re
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from tracemill.dataset import origins
from tracemill.dataset.keys import conversation_id
from tracemill.dataset.records import PROMPTS, STAGED_REJECTED, Script
from tracemill.dataset.runs.results import Example, SourceReading, Staged
from tracemill.dataset.tombstones import Forgotten
from tracemill.errors import FatalError, suggestion
from tracemill.model.messages import Message
from tracemill.model.spec import mode_name
from tracemill.recipe import Source
from tracemill.sources.cells import at_path, texts_in
from tracemill.sources.columns.account import Columns
from tracemill.sources.columns.advice import advice_to_import
from tracemill.sources.columns.carried import carried
from tracemill.sources.places.locate import Located
from tracemill.sources.rows import MAX_ROW_CHARS, TOO_LARGE, BadRow, NotAPrompt, Row, SourceRow, column_name
from tracemill.sources.sameness import task_hash
from tracemill.sources.shapes.found import Found
from tracemill.sources.shapes.script import answered_chars
from tracemill.steps.run import Run
from tracemill.steps.stage.benchmarks import Benchmarks
from tracemill.steps.stage.checks import PromptCheck
from tracemill.steps.stage.extent import LEAST_ROWS, Extent, paid_for
from tracemill.steps.stage.modes import RowModes
from tracemill.steps.stage.rejected import traces_of
from tracemill.steps.stage.scripts import ScriptReader
from tracemill.storage import Storage
from tracemill.storage.tables import to_parquet
from tracemill.wording import counted

log = logging.getLogger(__name__)

_HOPELESS_AFTER = 2000  # rows, all of them rejected
_JUDGED_EVERY = 20_000  # rows
_SHOWN_CHARS = 2400
_SHOWN_MATCHES = 5

_PART_ROWS = 50_000
_PART_BYTES = 32 << 20


class _Hashes(NamedTuple):
    exact: int  # of a prompt's conversation
    loose: int  # equal for prompts that count as duplicates


class Stager:
    """Reads one source once."""

    def __init__(
        self, run: Run, source: Source, located: Located, *, benchmarks: Benchmarks, forgotten: Forgotten, folder: str
    ) -> None:
        self._storage = run.storage
        self._dedupe = run.recipe.dedupe
        self._source = source
        self._label = source.label
        self._revision = located.revision
        self._template_words = origins.template_words(source.template)

        # What a row passes through, in this order.
        self._reader = ScriptReader(source, located)
        self._forgotten = forgotten
        self._benchmarks = benchmarks
        self._modes = RowModes(run.chat, run.recipe, source)
        sampling = run.recipe.sampling_of(source)
        self._prompt_check = cache(lambda own: PromptCheck(self._modes.chat(own), sampling, self._cut_short))
        self._columns = Columns(source)
        folder = f"{folder}/{uuid.uuid4().hex[:8]}"
        self._prompts = _PartWriter(run.storage, f"{folder}/prompts", PROMPTS)
        self._rejected = _PartWriter(run.storage, f"{folder}/rejected", STAGED_REJECTED)

        # The account of the rows.
        self._read = 0
        self._with_tools = 0
        self._shapes = Counter[str]()
        self._arguments = Counter[str]()
        self._cut_short = Counter[str]()
        self._filtered = Counter[str]()  # by the filter's name
        self._matches = Counter[str]()  # by the words that a row shares with a benchmark
        self._overruled = Counter[str]()  # by the request's field that gives way to the recipe's sampling
        self._examples: dict[str, Example] = {}  # by shape and mode
        self._problems = _Problems()
        self._unseen = {column_name(column) for column in source.named_columns}  # that no row has had yet

    def stage(self, extent: Extent | None) -> Staged:
        with self._reader.refusing("Source"):
            sampler = self._reader.sampler() if extent and extent.sampled else None
            if extent and sampler:
                rows = sampler.rows(self._source.seed, expected=extent.prompts * 5 // 4)
                whole = self._read_rows(rows, wanted=extent.prompts)
            elif extent and not extent.sampled:
                rows = self._reader.in_order(in_parts=True)
                whole = self._read_rows(rows, wanted=extent.prompts, least_rows=LEAST_ROWS)
            else:
                whole = self._read_rows(self._reader.in_order())
        self._require_usable()
        return Staged(
            source=self._label,
            revision=self._revision,
            parts=self._prompts.close(),
            rejected_parts=self._rejected.close(),
            shapes=dict(self._shapes),
            read=self._read,
            rejected=self._rejected.rows,
            filtered=dict(self._filtered),
            with_tools=self._with_tools,
            arguments=dict(self._arguments),
            sampled=sampler is not None,
            reading=SourceReading(
                whole=whole,
                columns=dict(self._columns.uses),
                examples=self._examples,
                matches=dict(self._matches.most_common(_SHOWN_MATCHES)),
                warnings=self._warnings(),
            ),
        )

    def _read_rows(self, rows: Iterator[SourceRow], wanted: int | None = None, least_rows: int = 0) -> bool:
        """Read until there are `wanted` distinct prompts, and all that have a reply. False if that left rows unread."""
        unfound = paid_for(self._storage, self._label) if wanted else set()
        distinct: set[int] = set()
        reported = time.monotonic()
        for file, number, row in rows:
            if wanted and len(distinct) >= wanted and not unfound and self._read >= least_rows:
                return False
            hashes = self._take(file, number, row)
            if hashes and wanted:
                unfound.discard(hashes.exact)
                distinct.add(hashes.loose)
            if self._read == _HOPELESS_AFTER and self._rejected.rows == self._read:
                break
            if self._read % _JUDGED_EVERY == 0:
                self._columns.require_accounted()
            if time.monotonic() - reported > 15:
                reported = time.monotonic()
                log.info("%s: %s rows read", self._label, f"{self._read:,}")
        return True

    def _take(self, file: str, number: int, row: Row) -> _Hashes | None:
        """Write a row as a prompt, reject it or filter it out. Returns the hashes of its prompt, if it makes one."""
        self._read += 1
        self._columns.see(row.values)
        self._unseen = {name for name in self._unseen if name not in row.values and at_path(row.values, name) is None}
        try:
            found, script = self._reader.script(row)
            source_id = self._reader.shapes.row_id(row.values) or str(number)
            text = _encoded(script, source_id)
            if arguments := self._modes.arguments_of(found, script):
                script = msgspec.structs.replace(script, arguments=arguments)
                text = _encoded(script, source_id)
            extras = carried(self._source, row.values)
            id_ = conversation_id(script)
            own = self._with_its_own_system(script, found.messages)
            row_mark = origins.row_mark(row.values)
            gist = origins.gist(own, script.tools, self._template_words)
            texts = origins.text_marks(own, _joined_cells(found))
            if self._forgotten.covers(id_, row_mark, gist, texts, script.said, own):
                raise NotAPrompt("forgotten")
            if (match := self._benchmarks.match(script)) is not None:
                self._matches[match[:200]] += 1
                raise NotAPrompt("exclude")
            self._prompt_check(arguments).check(script)
        except NotAPrompt as filtered:
            self._filtered[str(filtered)] += 1
            return None
        except BadRow as error:
            reason = str(error).encode(errors="replace").decode()
            rejected = {"source": self._label, "file": file, "position": row.position, "reason": reason}
            own_id = self._reader.shapes.row_id(row.values) or str(number)
            traces = traces_of(row, own_id, self._source, self._forgotten)
            if traces is None:
                self._filtered["forgotten"] += 1
                return None
            self._rejected.add(rejected | traces, size=len(reason) + len(traces["text"]))
            self._problems.note(f"{file}, row {row.position}", reason)
            return None
        hashes = _Hashes(exact=int(id_[:16], 16), loose=task_hash(script, self._dedupe))
        self._columns.weigh(found, hashes.exact, f"{file}, row {row.position}")
        self._prompt_check(arguments).foresee(script)
        self._shapes[found.shape] += 1
        for field in found.call.sampling:
            self._overruled[field] += 1
        if script.tools:
            self._with_tools += 1
        if arguments:
            self._arguments[arguments] += 1
        shape = f"{found.shape} and tools" if script.tools else found.shape
        if (kind := mode_name(shape, arguments)) not in self._examples:
            self._examples[kind] = self._example(script, source_id, row_mark, gist)
        prompt = {
            "id": id_,
            "source": self._label,
            "source_id": source_id,
            "exact": hashes.exact,
            "loose": hashes.loose,
            "answered": answered_chars(found, self._source),
            "script": text,
            "metadata": extras.metadata,
            "reference": extras.reference,
            "row": row_mark,
            "gist": gist,
            "texts": texts,
            "file": file,
            "position": row.position,
        }
        self._prompts.add(prompt, size=len(text) + extras.size)
        return hashes

    def _with_its_own_system(self, script: Script, messages: list[Message]) -> list[Message]:
        """What a script says, with the row's own system prompt in place of the recipe's."""
        if self._source.system == "keep":
            return script.said
        systems = [message for message in messages if message.role == "system" and message.content.strip()]
        return [*systems, *(message for message in script.said if message.role != "system")]

    def _example(self, script: Script, source_id: str, row_mark: int, gist: int) -> Example:
        opening = [msgspec.structs.replace(m, content=_shortened(m.content)) for m in script.opening]
        chat = self._modes.chat(script.arguments)
        tokens = None
        if chat.template is None:
            tools = [f"[available tool] {msgspec.json.encode(tool).decode()}" for tool in script.tools]
            text = "\n".join([*tools, *(f"[{message.role}] {message.content}" for message in opening)])
        else:
            ids = chat.render(opening, script.tools)
            text = chat.decode(ids)
            if opening == list(script.opening):
                tokens = len(ids)
        turns = len(script.follow_ups) + 1
        return Example(source_id, _shortened(text), tokens=tokens, turns=turns, row=row_mark, gist=gist)

    def _require_usable(self) -> None:
        label = self._label
        read = self._read
        rejected = self._rejected.rows
        if not read:
            raise FatalError(f"Source {label} is empty. Check its path.")
        if rejected > self._prompts.rows + self._filtered["exclude"] + self._filtered["forgotten"]:
            advice = "".join(f"\nBesides, {each}" for each in advice_to_import(self._columns.uses))
            raise FatalError(f"Source {label}: {rejected:,} of {read:,} rows are bad.\n{self._problems}{advice}")
        if self._unseen:
            raise FatalError(
                f"Source {label}: `where`, `id_column`, `keep_columns` or `reference_column` names the column "
                f"{min(self._unseen)}, which no row has. {suggestion(min(self._unseen), self._columns.uses)}"
            )
        if not self._prompts.rows:
            matched = "".join(f"\n  {count:,} share: {words}" for words, count in self._matches.most_common(3))
            raise FatalError(f"Source {label}: every row is removed by `{'` and `'.join(self._filtered)}`.{matched}")
        self._columns.require_accounted()

    def _warnings(self) -> list[str]:
        source = self._source
        found = advice_to_import(self._columns.uses)
        if self._rejected.rows:
            found.append(f"rejected rows, all of which the version will list:\n{self._problems}")
        for why, count in self._cut_short.most_common(3):
            found.append(f"{counted(count, 'conversation')} will end before the last turn, where {why}.")
        if self._overruled:
            fields = ", ".join(f"`{field}` ({count:,})" for field, count in self._overruled.items())
            found.append(f"the requests' own settings give way to the recipe's `sampling`: {fields}.")
        found += [
            f"`where` asks for {what}, which no row that was read has." for what in self._reader.where.unmatched()
        ]
        absent = [name for name in source.ignore_columns if column_name(name) not in self._columns.uses]
        if absent and not source.preset:
            found.append(f"`ignore_columns` names {', '.join(absent)}, which no row that was read has.")
        return found


def _joined_cells(found: Found) -> Iterator[str]:
    """The texts of the columns that a template, or the usual joining, has made a question of."""
    if found.shape == "template" or (found.question is not None and len(found.cells.used) > 1):
        for name in found.cells.used:
            yield from texts_in(found.cells.values.get(name))


def _shortened(text: str) -> str:
    if len(text) <= _SHOWN_CHARS:
        return text
    half = _SHOWN_CHARS // 2
    return f"{text[:half]} [{len(text) - _SHOWN_CHARS:,} characters] {text[-half:]}"


def _encoded(script: Script, source_id: str) -> str:
    try:
        source_id.encode()
        text = msgspec.json.encode(script).decode()
    except UnicodeError:
        raise BadRow("it holds half of a character (a lone surrogate), or bytes that are not text") from None
    except (TypeError, OverflowError):
        raise BadRow("its tools hold a value that JSON can't") from None
    if len(text) > MAX_ROW_CHARS:
        raise BadRow(TOO_LARGE)
    return text


class _Problems:
    """The commonest reasons for rejection, with an example of each."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._examples: dict[str, str] = {}

    def note(self, where: str, reason: str) -> None:
        kind = re.sub(r"\d+", "", reason)[:25]
        self._counts[kind] += 1
        self._examples.setdefault(kind, f"{where}: {reason}.")

    def __str__(self) -> str:
        return "\n".join(
            f"  {self._examples[kind]}" + (f" ({count - 1:,} more like it)" if count > 1 else "")
            for kind, count in self._counts.most_common(3)
        )


class _PartWriter:
    """Writes rows as Parquet files of bounded size."""

    def __init__(self, storage: Storage, stem: str, schema: pa.Schema) -> None:
        self._storage = storage
        self._stem = stem
        self._schema = schema
        self._pending: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._bytes = 0
        self.rows = 0

    def add(self, row: dict[str, Any], size: int) -> None:
        self._pending.append(row)
        self._bytes += size
        self.rows += 1
        if len(self._pending) >= _PART_ROWS or self._bytes >= _PART_BYTES:
            self.close()

    def close(self) -> list[str]:
        if self._pending:
            self._keys.append(f"{self._stem}-{len(self._keys):05d}.parquet")
            table = pa.Table.from_pylist(self._pending, schema=self._schema)
            self._storage.put(self._keys[-1], to_parquet(table))
            self._pending = []
            self._bytes = 0
        return self._keys
