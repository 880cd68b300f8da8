"""Whose turn it is. A run's chunks overlap, and the earlier ones have the first call on a server's slots."""

import time
from collections.abc import Collection

from tracemill.dataset.runs.folder import RunFolder
from tracemill.dataset.runs.progress import SHARE_SECONDS, ChunkProgress, chunk_progress
from tracemill.recipe.schema import MOST_PARALLEL_CHUNKS

_TRUSTED_SECONDS = 5 * SHARE_SECONDS  # so that no slot waits long for a chunk that was killed


def has_begun_all(run: RunFolder, index: int) -> bool:
    """Whether the chunk has begun all its conversations."""
    progress = chunk_progress(run, index)
    return progress is not None and ((progress.live and not progress.unbegun) or is_finished(progress))


def is_finished(progress: ChunkProgress) -> bool:
    """A chunk that was paused is done only for now."""
    return progress.state == "done" and not any(progress.left.values())


class EarlierChunks:
    """As their progress files show them."""

    def __init__(self, run: RunFolder, index: int) -> None:
        self._run = run
        self._unfinished = list(range(max(0, index - MOST_PARALLEL_CHUNKS), index))
        self._running: list[ChunkProgress] = []

    def poll(self) -> None:
        found = [progress for index in self._unfinished if (progress := chunk_progress(self._run, index))]
        done = {progress.index for progress in found if is_finished(progress)}
        self._unfinished = [index for index in self._unfinished if index not in done]
        self._running = [progress for progress in found if progress.state == "running"]

    @property
    def head_start(self) -> float:
        """How many seconds they get to fill an idle server. Chunks that begin together would else each fill it."""
        return min(SHARE_SECONDS * len(self._unfinished), _TRUSTED_SECONDS)

    def using(self, servers: Collection[str]) -> list[ChunkProgress]:
        """Where each worker launches a server of its own, the chunks of other workers are not in our way."""
        return [
            progress
            for progress in self._running
            if time.time() - progress.updated < _TRUSTED_SECONDS
            and any(server.name in servers for server in progress.servers)
        ]
