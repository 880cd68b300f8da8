"""A remote file that can be read at any place, by asking for ranges of its bytes."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, cast


@dataclass(frozen=True)
class Ranges:
    size: int
    fetch: Callable[[int, int], bytes]  # the bytes from a start up to, and without, an end

    def open(self, read_ahead: bool = True) -> BinaryIO:
        stream = _Stream(self.size, self.fetch)
        return io.BufferedReader(stream, buffer_size=1 << 18) if read_ahead else cast(BinaryIO, stream)


class _Stream(io.RawIOBase):
    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._fetch = fetch
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._size, self._position + len(buffer))
        if end <= self._position:
            return 0
        data = self._fetch(self._position, end)
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)
