"""The names and shapes of a drafter's weights, read from the headers of its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tracemill.model.torch_archive import tensors_in
from tracemill.model.weight_files import weight_names

Config = dict[str, Any]

_INTEGERS = {"I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?"}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


class Unservable(Exception):
    """Why SGLang would load a checkpoint wrongly or not at all, and what to do about it."""


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class Tensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int

    def integers(self) -> NDArray[np.int64]:
        """The values of a one-dimensional tensor."""
        if self.dtype not in _INTEGERS:
            raise Unservable(f"Its draft vocabulary is stored as {self.dtype}, not as integers. Export it again.")
        return np.fromfile(self.file, _INTEGERS[self.dtype], self.shape[0], offset=self.start).astype(np.int64)


@dataclass(frozen=True)
class Weights:
    files: list[Path]
    tensors: dict[str, Tensor]
    quantized: bool  # by ModelOpt, which says so in a file of its own


def read_object(path: Path) -> Config:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Config)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Unservable(f"Its {path.name} is not a JSON object: {error}. Copy the checkpoint again.") from None


def read_weights(folder: Path) -> Weights:
    names = weight_names([path.name for path in folder.iterdir() if path.suffix in (".safetensors", ".bin")])
    if not names:
        raise Unservable("It has no *.safetensors or pytorch_model.bin. Name a checkpoint that is complete.")
    index = folder / ("pytorch_model.bin.index.json" if names[0].endswith(".bin") else "model.safetensors.index.json")
    if index.exists():
        indexed = sorted(set(read_object(index).get("weight_map", {}).values()))
        if lacking := [name for name in indexed if name not in names]:
            raise Unservable(f"It lacks {lacking[0]}, which {index.name} names. Copy the checkpoint again.")
        names = indexed or names
    files = [folder / name for name in names]
    tensors: dict[str, Tensor] = {}
    for file in files:
        tensors |= _tensors(file) if file.suffix == ".safetensors" else _torch_tensors(file)
    return Weights(files, tensors, quantized=(folder / "hf_quant_config.json").exists())


def _torch_tensors(file: Path) -> dict[str, Tensor]:
    try:
        return {name: Tensor(file, *stored) for name, stored in tensors_in(file).items()}
    except ValueError:
        raise Unservable(
            f"Its {file.name} is cut short, or is no plain state dict of torch 1.6 or later. Copy the checkpoint "
            "again, or save its weights as model.safetensors."
        ) from None


def _tensors(file: Path) -> dict[str, Tensor]:
    damaged = Unservable(f"Its {file.name} is cut short, or is no safetensors file. Copy the checkpoint again.")
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        if length > _LONGEST_HEADER:
            raise damaged
        try:
            header = msgspec.json.decode(stream.read(length), type=Config)
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _Entry])
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise damaged from None
    start = _LENGTH_BYTES + length
    if not entries or start + max(entry.data_offsets[1] for entry in entries.values()) != file.stat().st_size:
        raise damaged
    return {name: Tensor(file, e.dtype, e.shape, start + e.data_offsets[0]) for name, e in entries.items()}
