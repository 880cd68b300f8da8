"""What a chunk has done so far, for its log, the run's page and the budget."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from tracemill.dataset.records import Prompt, Trace
from tracemill.dataset.runs.figures import duration
from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import TIMELINE_SECONDS, ChunkProgress, chunk_progress
from tracemill.dataset.runs.results import Chunk
from tracemill.model.chat import Chat
from tracemill.recipe.sampling import Sampling
from tracemill.web.rows.samples import Quota, Samples, sample_of
from tracemill.web.rows.shown import ShownRow

log = logging.getLogger(__name__)

_LOG_SECONDS = 15.0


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
        self._last_logged = 0.0
        self._tokens = 0
        self._conversations = 0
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
            self._last_logged = self._began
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
        self._conversations += 1

    def save(self, state: Literal["running", "done", "failed"], error: str | None = None) -> None:
        progress = msgspec.structs.replace(
            self.progress,
            state=state,
            error=error,
            updated=time.time(),
            tokens_per_second=self._per_second(self._tokens),
            conversations_per_second=self._per_second(self._conversations),
        )
        self._run.write(f"progress/{self._chunk.index:05d}.json", progress)
        samples = list(self._samples)  # a copy, since another thread may add one meanwhile
        if len(samples) > self._samples_saved:
            self._run.write(f"samples/{self._chunk.index:05d}.json", Samples(samples))
            self._samples_saved = len(samples)

    def log(self, periodic: bool) -> None:
        """A periodic line is left out if the last one is recent."""
        if not self.has_begun:
            return
        if periodic and time.monotonic() - self._last_logged < _LOG_SECONDS:
            return
        self._last_logged = time.monotonic()
        label = self._chunk.label.partition(":")[0]
        done = self._total - self.left
        line = f"{label}: {done:,} of {self._total:,} done, {self._per_second(self._tokens):,.0f} tokens/s"
        if self.left and self._conversations:
            line += f", about {duration(self.left / self._per_second(self._conversations))} left"
        log.info("%s", line)

    def _per_second(self, count: int) -> float:
        if self._began is None:
            return 0.0
        return count / max(1e-3, time.monotonic() - self._began)
