"""A version while it is being written."""

import io
from pathlib import Path

from tracemill.dataset.storage import Storage
from tracemill.dataset.versions.manifest import File, measure


class VersionWriter:
    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage, self._folder = storage, folder
        self.files: list[File] = []

    def add(self, path: str, data: bytes | Path, rows: int | None = None) -> None:
        key = f"{self._folder}/{path}"
        if self._storage.create(key, data):
            stream = data.open("rb") if isinstance(data, Path) else io.BytesIO(data)
        else:
            # An earlier attempt wrote it from the same records. It stands, and the manifest describes it.
            stream = self._storage.open(key)  # type: ignore[assignment]
        with stream:
            self.files.append(File(path, *measure(stream), rows))
