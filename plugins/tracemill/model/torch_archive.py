"""Where the tensors are in a file of `torch.save`, without torch. Nothing that the file names is imported or run."""

import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

# The types whose values are ever read, under safetensors' names, with the bytes of one value.
_INTEGERS = {"LongStorage": ("I64", 8), "IntStorage": ("I32", 4), "ByteStorage": ("U8", 1), "BoolStorage": ("BOOL", 1)}
_LONGEST_INDEX = 100_000_000
_ZIP_HEADER = struct.Struct("<26xHH")  # before each entry; it ends with the lengths of two fields that follow it


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file


class _Storage(NamedTuple):
    kind: str
    entry: str


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]


class _State(dict[str, Any]):
    """Unlike a plain dict, it takes the attributes that torch gives a state dict."""


class _Index(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: _State()  # not the class, to which a file could add attributes
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return lambda storage, offset, shape, *_: _View(storage, int(offset), tuple(map(int, shape)))
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return name  # as of a type of storage. Calling a text fails.

    def persistent_load(self, reference: Any) -> _Storage:
        _, kind, entry, *_ = reference
        return _Storage(str(kind), str(entry))


def tensors_in(file: Path) -> dict[str, Stored]:
    """Raises ValueError unless the file is a whole dict of tensors, in the format of torch 1.6 and later."""
    try:
        with zipfile.ZipFile(file) as archive, file.open("rb") as stream:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            if entries["data.pkl"].file_size > _LONGEST_INDEX:
                raise ValueError("its index is too long")
            with archive.open(entries["data.pkl"]) as index:
                views = _Index(index).load()
            tensors = {}
            for name, view in views.items():
                entry = entries[f"data/{view.storage.entry}"]
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("it has been compressed")
                stream.seek(entry.header_offset)
                start = entry.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size)))
                dtype, size = _INTEGERS.get(view.storage.kind, (view.storage.kind, 0))
                tensors[str(name)] = Stored(dtype, view.shape, start + view.offset * size)
            return tensors
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(str(error)) from None
