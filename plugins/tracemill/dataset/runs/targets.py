"""Where a source with `tokens` stands, as a plan has found it."""

import math

import msgspec


class Target(msgspec.Struct, frozen=True):
    tokens: int
    published: int  # by its finished prompts
    open: bool = False  # it may yet take more prompts, or fewer
    shortfall: str | None = None  # why it ends with fewer tokens
    needed: int | None = None  # prompts; None until its replies tell
    available: int | None = None  # the most prompts that it could take; None if it has rows that are not read yet
    imported: int = 0  # of the published tokens
    # While it is open, in prompts:
    begun: int = 0  # those with a stored reply, whether it takes them for now or not
    at_most: int = 0  # that it could take of those that are read
    to_read: int = 0  # if it has to be read further

    def prompts_to_come(self, selected: int) -> int:
        """How many it is likely to take beyond those, as far as its replies tell."""
        likely = min(self.needed or 0, self.available or self.needed or 0)
        return max(0, likely - selected)

    def prompts_at(self, tokens: float, prompts: int) -> int:
        """How many prompts it takes in all, if so many `prompts` publish so many `tokens`."""
        if not tokens:
            return prompts
        needed = math.ceil(self.tokens * prompts / tokens)
        return min(needed, self.available or needed)
