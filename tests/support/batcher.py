"""A model of SGLang's scheduler: slots, a KV pool, retractions, and steps that slow as batches and contexts grow.

It has no clock of its own, so a test can run it in real time or as fast as it likes.
"""

from collections import deque
from dataclasses import dataclass, field

_RESERVED = 0.3  # of the tokens that a request may yet make. SGLang's share falls from 0.7 to 0.1.


@dataclass(eq=False)
class Job:
    prompt: int
    length: int
    most: int
    made: int = 0
    retractions: int = 0

    @property
    def context(self):
        return self.prompt + self.made


@dataclass
class Batcher:
    slots: int = 64
    pool: int = 1_000_000
    step: float = 0.01  # seconds, as are the next three
    per_request: float = 0
    per_context_token: float = 0
    per_prefilled_token: float = 0
    gpus: int = 0
    waiting: deque = field(default_factory=deque)
    running: list = field(default_factory=list)
    prefill_seconds: float = 0
    steps: int = 0
    stepped: int = 0

    @property
    def used(self):
        return sum(job.context for job in self.running)

    def remove(self, job):
        for jobs in (self.waiting, self.running):
            if job in jobs:
                jobs.remove(job)

    def advance(self):
        """One prefill, or else one step of decoding. Returns its seconds, and the jobs that it has given a token."""
        if batch := self._admitted():
            seconds = self.per_prefilled_token * sum(job.context for job in batch)
            self.prefill_seconds += seconds
        else:
            while len(self.running) > 1 and self.used + len(self.running) > self.pool:
                youngest = min(self.running, key=lambda job: job.made)
                youngest.retractions += 1
                self.running.remove(youngest)
                self.waiting.append(youngest)
            batch = list(self.running)
            seconds = self.step + self.per_request * len(batch) + self.per_context_token * self.used
            self.steps += bool(batch)
            self.stepped += len(batch)
        for job in batch:
            job.made += 1
        self.running = [job for job in self.running if job.made < job.length]
        return seconds, batch

    def _admitted(self):
        def needs(job):
            return job.context + _RESERVED * min(4096, job.most - job.made)

        admitted = []
        if self.waiting and len(self.running) < self.slots:
            free = self.pool - sum(map(needs, self.running))
            while self.waiting and len(self.running) < self.slots:
                free -= needs(self.waiting[0])
                if free < 0 and self.running:
                    break
                admitted.append(self.waiting.popleft())
                self.running.append(admitted[-1])
        return admitted

    def loads(self):
        """As /v1/loads has it."""
        rank = {
            "num_running_reqs": len(self.running),
            "num_waiting_reqs": len(self.waiting),
            "max_running_requests": self.slots,
            "token_usage": self.used / self.pool,
            "total_prefill_busy_us": int(self.prefill_seconds * 1e6),
            "decode_moments": [self.steps, self.stepped] if self.steps else None,
        }
        return {
            "accelerator": "NVIDIA H100" if self.gpus else None,
            "num_accelerators": self.gpus or 1,
            "loads": [rank],
        }
