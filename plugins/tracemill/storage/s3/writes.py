"""Writes to S3 that land whole, and conditional ones also on a store that has no conditions.

A connection may be cut at any byte. SeaweedFS takes a PUT that ends after its headers for an empty object, and may
even report a success. So each write carries its MD5, a success is held against what was sent, and an empty object where
there should be bytes counts as absent.
"""

from __future__ import annotations

import base64
import hashlib
import logging
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from boto3.exceptions import S3UploadFailedError

from tracemill.storage.base import Missing, opened
from tracemill.storage.s3.bucket import Bucket, Collision, Conflict, Cut, NoConditions, despite

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

log = logging.getLogger(__name__)

_SINGLE_PUT_BYTES = 1 << 30
_WRITE_ID = "tracemill-write"
_MOST_TORN_WRITES = 5
_EMPTY_MD5 = "d41d8cd98f00b204e9800998ecf8427e"
_SETTLE_SECONDS = 1.0  # for a racing write to land, on a store without conditional writes
_MARKS_CHARS = 1024  # S3 allows 2 kB of metadata


class _Standing(NamedTuple):
    """The object that a conditional write has lost to."""

    is_ours: bool
    is_whole: bool  # it has the bytes that we sent
    tag: str


class Writer:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._conditional: bool | None = None  # until it is probed
        self._probing = threading.Lock()

    def create(self, key: str, data: bytes | Path) -> bool:
        size = _size(data)
        entry = self._bucket.entry(key)
        if entry and (entry.size or not size):  # an empty object counts only if it is meant to be empty
            return False
        if size > _SINGLE_PUT_BYTES and isinstance(data, Path):
            # boto3's multipart upload takes no condition. Racing writers of one key write the same bytes.
            self._bucket.call(key, lambda client: self._upload_in_parts(client, key, data))
            return True
        return self.put_if(key, data, entry.tag if entry else None)

    def _send(self, key: str, data: bytes | Path, **options: Any) -> str | None:
        """One write. Returns None if the store has all of it, and else the tag of the part that it has stored."""
        md5 = _md5(data)

        def write(client: S3Client) -> str:
            with opened(data) as body:
                checksum = base64.b64encode(bytes.fromhex(md5)).decode()
                return client.put_object(**self._bucket.at(key), Body=body, ContentMD5=checksum, **options)["ETag"]

        tag = despite(Collision, lambda: self._bucket.call(key, write))
        if tag.strip('"') == md5:
            return None
        if tag.strip('"') == _EMPTY_MD5:
            return tag
        # Not every tag is an MD5: an encrypted object's is not. A cut always shows in the size.
        entry = self._bucket.entry(key)
        if entry and entry.tag == tag and entry.size != _size(data):
            return tag
        return None

    def _upload_in_parts(self, client: S3Client, key: str, path: Path) -> None:
        try:
            client.upload_file(str(path), **self._bucket.at(key))
        except S3UploadFailedError as error:
            raise error.__context__ or error from None  # which has S3's code
        if self._bucket.head(client, key).size != _size(path):
            client.delete_object(**self._bucket.at(key))
            raise self._kept_tearing(key)

    def put(self, key: str, data: bytes | Path, **options: Any) -> None:
        for _ in range(_MOST_TORN_WRITES):
            if self._send(key, data, **options) is None:
                return
        raise self._kept_tearing(key)

    def put_if(self, key: str, data: bytes | Path, tag: str | None) -> bool:
        """Write if the object still has this tag, or with None, if there is no object. Returns whether it wrote."""
        if not self._has_conditional_writes():
            return self._put_and_see_who_stands(key, data, tag)
        # Rivals may write the very same bytes, so only a mark tells our write from theirs.
        mark = uuid.uuid4().hex

        def look(client: S3Client) -> _Standing:
            reply = client.get_object(**self._bucket.at(key))
            has_our_mark = mark in reply["Metadata"].values()
            is_whole = _md5(reply["Body"].read()) == _md5(data)
            was_cut = reply["ContentLength"] == 0 and not is_whole
            return _Standing(is_ours=has_our_mark or was_cut, is_whole=is_whole, tag=reply["ETag"])

        for _ in range(_MOST_TORN_WRITES):
            condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
            try:
                tag = self._send(key, data, Metadata={_WRITE_ID: mark}, **condition)
            except Missing:
                return False
            except Conflict:
                # boto3 sends a write again if it was cut, and the second may then lose to the first.
                try:
                    standing = self._bucket.call(key, look)
                except Missing:
                    return False
                if not standing.is_ours:
                    return False
                tag = None if standing.is_whole else standing.tag
            if tag is None:  # or else a store that ignores the MD5 has kept a part, which the next try replaces
                return True
        raise self._kept_tearing(key)

    def _has_conditional_writes(self) -> bool:
        with self._probing:
            if self._conditional is None:
                self._conditional = self._refuses_writes_that_must_fail()
                if not self._conditional:
                    log.warning(
                        "%s has no conditional writes. Let only one run at a time work on it.", self._bucket.uri
                    )
            return self._conditional

    def _refuses_writes_that_must_fail(self) -> bool:
        """Some stores say that they have no conditional writes. Others take the condition and ignore it."""
        key = f"work/probe-{uuid.uuid4().hex}"
        self.put(key, b"")
        try:
            for condition in ({"IfNoneMatch": "*"}, {"IfMatch": f'"{"0" * 32}"'}):
                with suppress(Conflict):
                    self._send(key, b"", **condition)
                    return False
            return True
        except NoConditions:
            return False
        finally:
            self._bucket.delete([{"Key": self._bucket.prefix + key}])

    def _put_and_see_who_stands(self, key: str, data: bytes | Path, tag: str | None) -> bool:
        """`put_if` without the store's help. Racing writers all write, wait for each other, and the last one wins.

        An object also has the marks of those that it has replaced, so a write that another has built on has won too.
        """

        def tag_and_marks(client: S3Client) -> tuple[str, str]:
            head = client.head_object(**self._bucket.at(key))
            return head["ETag"], "".join(head["Metadata"].values())

        def look() -> tuple[str | None, str]:
            try:
                return self._bucket.call(key, tag_and_marks)
            except Missing:
                return None, ""

        standing_tag, marks = look()
        if standing_tag != tag:
            return False
        mark = uuid.uuid4().hex
        self.put(key, data, Metadata={_WRITE_ID: (mark + marks)[:_MARKS_CHARS]})
        time.sleep(_SETTLE_SECONDS)
        _, marks = look()
        return mark in marks

    def _kept_tearing(self, key: str) -> Cut:
        return Cut(f"{self._bucket.uri}/{key}: S3 kept storing only a part of what was sent. Try again.")


def _md5(data: bytes | Path) -> str:
    with opened(data) as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _size(data: bytes | Path) -> int:
    return data.stat().st_size if isinstance(data, Path) else len(data)
