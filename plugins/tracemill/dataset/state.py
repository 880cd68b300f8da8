"""What lasts from run to run."""

from typing import Any

import msgspec

DATASET = "work/dataset.json"


class Dataset(msgspec.Struct, frozen=True):
    """What lasts from run to run."""

    date: str  # told to templates that ask for today's, so that midnight changes no prompt
    epoch: int = 0
    complete_epoch: int = -1  # the last that has a complete version
    current_run: str | None = None
    # As of the last run that was planned: prompts by source, and what their replies were made from.
    selected: dict[str, int] = {}
    finished: dict[str, int] = {}
    basis: dict[str, str] = {}
    sampled: list[str] = []  # the sources whose `shuffle` draws rows by their position
    template_kwargs: list[dict[str, Any]] = []  # all that its runs have had
