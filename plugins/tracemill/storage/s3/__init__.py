"""Storage under an S3 prefix."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import IncompleteReadError

from tracemill.storage.base import Entry, Missing
from tracemill.storage.ranges import Ranges
from tracemill.storage.s3.bucket import Bucket
from tracemill.storage.s3.writes import Writer

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_SINGLE_COPY_BYTES = 4 << 30


class S3Storage:
    remote = True

    def __init__(self, uri: str, connect: Callable[[], S3Client]) -> None:
        self._bucket = Bucket(uri, connect)
        self._writer = Writer(self._bucket)
        self._prefix = self._bucket.prefix
        self.uri = self._bucket.uri

    def get(self, key: str) -> bytes:
        return self.get_tagged(key)[0]

    def get_tagged(self, key: str, **options: Any) -> tuple[bytes, str]:
        def read(client: S3Client) -> tuple[bytes, str]:
            reply = client.get_object(**self._bucket.at(key), **options)
            data = reply["Body"].read()
            if len(data) != reply["ContentLength"]:
                raise IncompleteReadError(actual_bytes=len(data), expected_bytes=reply["ContentLength"])
            return data, reply["ETag"]

        return self._bucket.call(key, read)

    def open(self, key: str) -> BinaryIO:
        return self.ranges(key).open()

    def ranges(self, key: str) -> Ranges:
        size = self._bucket.call(key, lambda client: self._bucket.head(client, key)).size
        return Ranges(size, lambda start, end: self.get_tagged(key, Range=f"bytes={start}-{end - 1}")[0])

    def entry(self, key: str) -> Entry | None:
        return self._bucket.entry(key)

    def exists(self, key: str) -> bool:
        return self.entry(key) is not None

    def list(self, folder: str) -> dict[str, Entry]:
        prefix = self._prefix + (f"{folder.rstrip('/')}/" if folder else "")

        def walk(client: S3Client) -> dict[str, Entry]:
            pages = self._pages(client, "list_objects_v2", Prefix=prefix)
            return {
                item["Key"].removeprefix(self._prefix): Entry(
                    item["Size"], item["LastModified"].timestamp(), item["ETag"]
                )
                for page in pages
                for item in page.get("Contents", [])
                if not item["Key"].endswith("/")
            }

        return dict(sorted(self._bucket.call(folder, walk).items()))

    def folders(self, folder: str) -> set[str]:
        prefix = f"{self._prefix}{folder}/"

        def look(client: S3Client) -> set[str]:
            pages = self._pages(client, "list_objects_v2", Prefix=prefix, Delimiter="/")
            return {item["Prefix"][len(prefix) : -1] for page in pages for item in page.get("CommonPrefixes", [])}

        return self._bucket.call(folder, look)

    def put(self, key: str, data: bytes) -> None:
        self._writer.put(key, data)

    def create(self, key: str, data: bytes | Path) -> bool:
        return self._writer.create(key, data)

    def copy(self, source: str, key: str) -> None:
        entry = self.entry(key)
        if entry and entry.size:
            return
        original: Any = self._bucket.at(source)
        in_one = TransferConfig(multipart_threshold=_SINGLE_COPY_BYTES)
        self._bucket.call(source, lambda client: client.copy(original, **self._bucket.at(key), Config=in_one))

    def replace(self, key: str, data: bytes, tag: str) -> bool:
        try:
            return self.get_tagged(key)[1] == tag and self._writer.put_if(key, data, tag)
        except Missing:
            return False

    def delete(self, keys: Iterable[str]) -> None:
        self._bucket.delete([{"Key": self._prefix + key} for key in keys])

    def old_copies(self, remove: bool) -> int:
        def walk(client: S3Client) -> Sequence[dict[str, str]]:
            return [
                {"Key": item["Key"], "VersionId": item["VersionId"]}
                for page in self._pages(client, "list_object_versions", Prefix=self._prefix)
                for item in page.get("Versions", [])
                if not item["IsLatest"]
            ]

        old = self._bucket.call("", walk)
        if remove:
            self._bucket.delete(old)
        return len(old)

    def sweep(self) -> None:
        """An object appears whole or not at all."""

    def _pages(self, client: S3Client, operation: Any, **options: str) -> Iterator[Any]:
        for page in client.get_paginator(operation).paginate(Bucket=self._bucket.name, **options):
            yield page
            if not page["IsTruncated"]:  # which a reply that was cut lacks, and would pass for an empty folder
                return
