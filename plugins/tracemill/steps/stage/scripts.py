"""The scripts in a source's rows, as far as its split and its filters let them through."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from tracemill.dataset.records import FollowUp, Script
from tracemill.errors import FatalError
from tracemill.model.messages import Message
from tracemill.recipe import Source
from tracemill.sources.formats.reader import reader_for
from tracemill.sources.places.locate import Located
from tracemill.sources.places.sampling import Sampler
from tracemill.sources.rows import BadRow, BadRule, NotAPrompt, Row, SourceRow, Unreadable, column_name
from tracemill.sources.shapes.detect import Shapes
from tracemill.sources.shapes.found import Found
from tracemill.sources.shapes.script import to_script
from tracemill.sources.shapes.sglang_log import LogLines, is_log_line
from tracemill.sources.splits import EVERY_SPLIT, is_split, kind_of, split_named
from tracemill.sources.where import Where
from tracemill.steps.stage.extent import LEAST_SAMPLED_ROWS


class ScriptReader:
    """A source's rows, and the scripts in those that its filters let through."""

    def __init__(self, source: Source, located: Located, benchmark: bool = False) -> None:
        self.source = source
        self._located = located
        self.shapes = Shapes(source, text_only=benchmark)
        self.where = Where(source.where)
        self._split = None if located.has_split or source.split == EVERY_SPLIT else source.split
        self._splits: set[str] = set()  # in a `split` column
        self._may_mix_splits = benchmark or source.split == EVERY_SPLIT or "split" in map(column_name, source.where)
        self._file = ""
        self._log_lines = LogLines()
        self._sampler: Sampler | None = None

    def in_order(self, in_parts: bool = False) -> Iterator[SourceRow]:
        reader = reader_for(self.source, self.shapes.is_header)
        number = 0
        for file in self._located.files():
            self._file = file.name
            for row in file.rows(reader, in_parts):
                number += 1
                yield SourceRow(file.name, number, row)

    def sampler(self) -> Sampler | None:
        """A sampler if the source is large and all Parquet, and else None."""
        files = self._located.files()
        if not all(file.is_parquet for file in files):
            return None
        sampler = Sampler(files)
        self._sampler = sampler if sampler.total > LEAST_SAMPLED_ROWS else None
        return self._sampler

    @property
    def file(self) -> str:
        """The name of the file that is being read."""
        return self._sampler.file if self._sampler else self._file

    def script(self, row: Row) -> tuple[Found, Script]:
        if row.problem:
            raise BadRow(row.problem)
        if is_log_line(row.values):
            self._log_lines.sift(row.values)
        if isinstance(split := row.values.get("split"), str):
            self._sift_by_split(split_named(split))
        try:
            if not self.where.passes(row.values):
                raise NotAPrompt("where")
            found = self.shapes.read(row.values)
        except BadRule as error:
            raise Unreadable(str(error), f"{self.file}, row {row.position}") from None
        return found, to_script(found, self.source)

    def _sift_by_split(self, split: str) -> None:
        """Files of one split may have rows of others: the Hub calls any lone file `train`."""
        if len(self._splits) < 10 or is_split(split):
            self._splits.add(split)
        if self._split and split != split_named(self._split):
            raise NotAPrompt("split")
        if self._split or self._may_mix_splits:
            return
        if self.source.split:
            # The files are those of the split. Their column may as well name a subject, such as `math`.
            if is_split(split) and split != kind_of(self.source.split):
                raise NotAPrompt("split")
        elif len(self._splits) > 1 and self._splits & {"validation", "test"}:
            one = "`where: {split: NAME}`" if self._located.has_split else "`split: NAME`"
            raise Unreadable(
                f"its `split` column has {', '.join(sorted(self._splits))}, so held-out rows would be trained on. "
                f"Give the source {one} with one of them, or `split: {EVERY_SPLIT}` to read every row"
            )

    @contextmanager
    def refusing(self, kind: str) -> Iterator[None]:
        """Stop the run if a file is unreadable or the split is not there. `kind` begins the message."""
        try:
            yield
        except Unreadable as error:
            raise FatalError(f"{kind} {self.source.label}, {error.file or self.file}: {error}.") from None
        if self._split and split_named(self._split) != "train" and not self._splits:
            raise FatalError(
                f"{kind} {self.source.label} has no split {self._split!r}: neither its files' names nor a `split` "
                "column tell of one. Remove `split` to read it whole."
            )


def benchmark_scripts(source: Source, located: Located) -> Iterator[Script]:
    """The items of an `exclude` set. A row that can't be read would let its item through, so it stops the run."""
    rows = ScriptReader(source, located, benchmark=True)
    count = 0
    with rows.refusing("Exclude set"):
        for file, _, row in rows.in_order():
            try:
                found, script = rows.script(row)
                # A question leaks even without its options or passage. An instruction without its input doesn't.
                if found.question and found.column != "instruction":
                    bare = FollowUp((Message("user", found.question),))
                    script = msgspec.structs.replace(script, follow_ups=(*script.follow_ups, bare))
                yield script
                count += 1
            except NotAPrompt:
                continue
            except BadRow as error:
                raise FatalError(f"Exclude set {source.label}, {file}, row {row.position}: {error}.") from None
    if not count:
        raise FatalError(f"Exclude set {source.label} has no rows. Check its path and filters.")
