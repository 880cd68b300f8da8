"""A folder's weights, told apart without reading them whole. The agent on a remote host has this module too."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

# All that a worker needs: config, tokenizer, template and the code behind them.
SMALL_FILES = ["*.json", "merges.txt", "vocab.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
_SAMPLED = "sampled-"
_SAMPLED_BLOCKS = 64
_BLOCK_BYTES = 1 << 14


@dataclass(frozen=True)
class WeightFile:
    name: str
    size: int
    hash: str

    def matches(self, local: WeightFile) -> bool:
        """The Hub's hash can't be compared with a local copy without reading it all, but its size can."""
        return self.size == local.size and (self.hash == local.hash or not self.hash.startswith(_SAMPLED))


def small_names(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatch(name, pattern) for pattern in SMALL_FILES))


def weight_names(names: list[str]) -> list[str]:
    """The files that a server loads: the best format that is there."""
    for pattern in ("*.safetensors", "pytorch_model*.bin", "*.pt", "*.gguf"):
        if found := sorted(name for name in names if fnmatch(name, pattern)):
            return found
    return []


def local_weights(folder: Path) -> list[WeightFile]:
    names = weight_names([path.name for path in folder.glob("*") if path.is_file()])
    return [sampled(folder / name, name) for name in names]


def sampled(path: Path, name: str) -> WeightFile:
    """Its size and sampled blocks, since hashing a terabyte on every run would take too long."""
    size = path.stat().st_size
    sample = hashlib.sha256()
    with path.open("rb") as file:
        for block in range(_SAMPLED_BLOCKS):
            file.seek(max(0, size - _BLOCK_BYTES) * block // (_SAMPLED_BLOCKS - 1))
            sample.update(file.read(_BLOCK_BYTES))
    return WeightFile(name, size, _SAMPLED + sample.hexdigest())
