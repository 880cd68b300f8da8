"""The replay proof's measure: how far the logprobs of a reply, scored afterwards, are from those it was made with."""

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracemill.dataset.sessions import LEAST_TOLERANCE
from tracemill.servers.backends.base import Ask, Backend

_WINDOW = 64
_MARGIN = 3  # over the noise of a few short replies, since a long one has more windows to be unlucky in
_TRIALS, _DROPPED_IDS = 3, 2


async def distance(
    backend: Backend, prompt: list[int], output: list[int], logprobs: Sequence[float], rid: str
) -> float:
    """The mean absolute difference over the worst 64 tokens in a row, so that a long reply can't dilute a fault."""
    scored = await backend.score(prompt, output, rid)
    gaps = np.abs(np.array(scored) - np.array(logprobs[: len(output)]))
    width = min(_WINDOW, len(gaps))
    return float(np.nan_to_num(np.convolve(gaps, np.ones(width) / width, "valid").max(), nan=1e9, posinf=1e9))


@dataclass(frozen=True)
class Calibration:
    """One server's distances. 16-bit kernels give other logprobs in another batch, and by how much varies."""

    intact: float  # the worst of some sound replies
    damaged: float  # the same replies, on average, after their prompt has lost its end

    @property
    def tolerance(self) -> float:
        return max(LEAST_TOLERANCE, min(_MARGIN * self.intact, (self.intact + self.damaged) / 2))

    @property
    def tells_apart(self) -> bool:
        return self.damaged > max(2 * self.intact, LEAST_TOLERANCE)


async def calibrate(backend: Backend, prompt: list[int], hot: bool, tokens: int, vocab_size: int) -> Calibration | None:
    """None if the server returns no logprobs. `hot`: logprobs that are scaled by temperature must stand out."""
    sampling = {"temperature": 5 if hot else 1, "top_k": 5, "max_new_tokens": tokens}

    def rid() -> str:
        return f"preflight-{uuid.uuid4().hex}"

    trials = (backend.generate(Ask(prompt, sampling, rid(), vocab_size, logprobs=True)) for _ in range(_TRIALS))
    replies = await asyncio.gather(*trials)
    if not all(reply.logprobs for reply in replies):
        return None
    intact, damaged = [
        await asyncio.gather(*(distance(backend, ids, r.output_ids.tolist(), r.logprobs, rid()) for r in replies))
        for ids in (prompt, prompt[:-_DROPPED_IDS])
    ]
    return Calibration(max(intact), float(np.mean(damaged)))
