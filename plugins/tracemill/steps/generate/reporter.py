"""What a chunk has done so far, for its log, the run's page and the budget."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from tracemill.dataset.records import Prompt, Trace
from tracemill.dataset.runs.figures import how_far
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import TIMELINE_SECONDS, ChunkProgress, Seldom, chunk_progress, progress_log
from tracemill.dataset.runs.results import Chunk
from tracemill.model.chat import Chat
from tracemill.recipe.sampling import Sampling
from tracemill.web.rows.samples import Quota, Samples, sample_of
from tracemill.web.rows.shown import ShownRow

log = logging.getLogger(__name__)


class Reporter:
    """Counts on from the chunk's earlier attempts. Only `save` may be called from another thread."""

    def __init__(self, run: RunFolder, chunk: Chunk, samplings: dict[str, Sampling], chat: Callable[[], Chat]) -> None:
        self._run = run
        self._chunk = chunk
        self._chat = chat
        self._total = chunk.replies(samplings).total()
        self.progress = chunk_progress(run, chunk.index) or ChunkProgress(chunk.index)
        # In this attempt:
        self._began: float | None = None
        self._seldom = Seldom()
        self._tokens = 0
        self._quota = Quota(each=2)
        self._samples: list[ShownRow] = []
        self._samples_saved = 0

    @property
    def left(self) -> int:
        """How many conversations are not finished."""
        return sum(self.progress.left.values())

    @property
    def has_begun(self) -> bool:
        return self._began is not None

    def expect(self, sources: Sequence[str]) -> None:
        """`sources` has the source of each conversation that is still to generate."""
        self.progress.left = dict(Counter(sources))

    def begin(self, slots: int) -> None:
        if not self.has_begun:
            self._began = time.monotonic()
            self._seldom = Seldom()
        if not self.progress.began:
            self.progress.began = time.time()
        self.progress.slots = slots

    def tokens_arrived(self, count: int) -> None:
        self._tokens += count
        self.progress.tokens += count
        tick = int(time.time() // TIMELINE_SECONDS)
        self.progress.timeline[tick] = self.progress.timeline.get(tick, 0) + count

    def reply(self, prompt: Prompt, trace: Trace, reasons: Sequence[str], seconds: float) -> None:
        """Counts a finished reply. `reasons` are those for its quarantine."""
        record = trace.generation
        progress = self.progress
        progress.request_seconds += seconds
        progress.wasted_tokens += record.lost_tokens
        if reasons:
            progress.wasted_tokens += record.output_tokens
        else:
            progress.kept_tokens += record.output_tokens
        progress.lengths.add(record.reasoning_tokens, record.output_tokens)
        for fault in record.faults:
            progress.faults[fault] = progress.faults.get(fault, 0) + 1
        if self._quota.take(prompt.source, reasons):
            self._samples.append(sample_of(self._chat(), trace, source_id=prompt.source_id, reasons=reasons))

    def conversation_done(self, source: str, tokens: int) -> None:
        self.progress.left[source] -= 1
        self.progress.finished_tokens += tokens
        self.progress.longest_tokens = max(self.progress.longest_tokens, tokens)

    def save(self, state: Literal["running", "done", "failed"], error: str | None = None) -> None:
        progress = msgspec.structs.replace(self.progress, state=state, error=error, updated=time.time())
        self._run.write(f"progress/{self._chunk.index:05d}.json", progress)
        samples = list(self._samples)  # a copy, since another thread may add one meanwhile
        if len(samples) > self._samples_saved:
            self._run.write(f"samples/{self._chunk.index:05d}.json", Samples(samples))
            self._samples_saved = len(samples)

    def log(self, periodic: bool) -> None:
        """A periodic line is left out if the last one is recent. Chunks overlap, so only the run has a time left."""
        if self._began is None or (periodic and not self._seldom.is_due()):
            return
        label = self._chunk.label.partition(":")[0]
        rate = self._tokens / max(1e-3, time.monotonic() - self._began)
        figures = how_far(self._total - self.left, self._total, self.progress.tokens, rate)
        (progress_log if periodic else log).info("%s: %s", label, figures)
