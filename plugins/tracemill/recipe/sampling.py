"""A recipe's `sampling`, and a source's own."""

from typing import Annotated, Literal

from pydantic import Field

from tracemill.recipe.fields import Count, Section, Share


class Sampling(Section):
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Count | Literal[-1] | None = None
    min_p: Share | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=2)] | None = None
    max_new_tokens: Count = 16384
    max_total_tokens: Count | None = None
    seed: int = 0
    samples: Count = 1

    def cap(self, prompt_tokens: int) -> int:
        """The most tokens to generate after a prompt; 0 if it leaves too little room for a useful reply."""
        if self.max_total_tokens is None:
            return self.max_new_tokens
        room = self.max_total_tokens - prompt_tokens
        least = max(1, min(256, self.max_new_tokens, self.max_total_tokens // 2))
        return min(room, self.max_new_tokens) if room >= least else 0
