"""Storage under an S3 prefix.

A connection may be cut at any byte. SeaweedFS takes a PUT that ends after its headers for an empty object, and may
even report a success. So each write carries its MD5, a success is held against what was sent, and an empty object where
there should be bytes counts as absent. A reply that is cut within its headers looks whole to boto3, so each request
reads a field that such a reply lacks.
"""

from __future__ import annotations

import base64
import hashlib
import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeVar

from boto3.exceptions import Boto3Error, S3UploadFailedError
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    IncompleteReadError,
    NoCredentialsError,
    ParamValidationError,
    ResponseStreamingError,
)
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from tracemill.errors import FatalError, UsageError
from tracemill.storage.base import Entry, Missing, StorageError, opened
from tracemill.storage.ranges import Ranges
from tracemill.storage.shutdown import unless_given_up

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

log = logging.getLogger(__name__)
T = TypeVar("T")

_MISSING = {"NoSuchKey", "404"}
# A HEAD reply has no body, so its errors come as bare status codes.
_CREDENTIALS = {
    "ExpiredToken",
    "InvalidToken",
    "TokenRefreshRequired",
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "400",
}
_TORN = {"BadDigest", "IncompleteBody", "InvalidPart", "EntityTooSmall"}
_FORBIDDEN = {"AccessDenied", "403"}
_KEYS = "Set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or name a `connection`."
_RIGHTS = (
    "Reading needs s3:GetObject and s3:ListBucket, without which a missing file is denied too. Writing also needs "
    "s3:PutObject and s3:DeleteObject."
)
_LOGIN = re.compile(r"(?<=Invalid endpoint: ).*@", re.S)
_SINGLE_PUT_BYTES = 1 << 30
_SINGLE_COPY_BYTES = 4 << 30
_WRITE_ID = "tracemill-write"
_MOST_TORN_WRITES = 5
_EMPTY_MD5 = "d41d8cd98f00b204e9800998ecf8427e"
_SETTLE_SECONDS = 1.0  # for a racing write to land, on a store without conditional writes
_MARKS_CHARS = 1024  # S3 allows 2 kB of metadata


class _Conflict(Exception):
    """A conditional write lost."""


class _Collision(StorageError):
    """A conditional write met another request for its key. Neither need have won."""


class _Cut(StorageError):
    """A request or its reply did not arrive whole."""


class _NoConditions(StorageError):
    """The store refuses conditional writes."""


class _Standing(NamedTuple):
    """The object that a conditional write has lost to."""

    is_ours: bool
    is_whole: bool  # it has the bytes that we sent
    tag: str


class S3Storage:
    remote = True

    def __init__(self, uri: str, connect: Callable[[], S3Client]) -> None:
        self.uri = uri.rstrip("/")
        self._bucket, _, prefix = self.uri.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._connect = connect
        self._client: S3Client | None = None
        self._conditional: bool | None = None  # until it is probed
        self._probing = threading.Lock()

    def get(self, key: str) -> bytes:
        return self.get_tagged(key)[0]

    def get_tagged(self, key: str, **options: Any) -> tuple[bytes, str]:
        def read(client: S3Client) -> tuple[bytes, str]:
            reply = client.get_object(**self._at(key), **options)
            data = reply["Body"].read()
            if len(data) != reply["ContentLength"]:
                raise IncompleteReadError(actual_bytes=len(data), expected_bytes=reply["ContentLength"])
            return data, reply["ETag"]

        return self._call(key, read)

    def open(self, key: str) -> BinaryIO:
        return self.ranges(key).open()

    def ranges(self, key: str) -> Ranges:
        size = self._call(key, lambda client: self._head(client, key)).size
        return Ranges(size, lambda start, end: self.get_tagged(key, Range=f"bytes={start}-{end - 1}")[0])

    def entry(self, key: str) -> Entry | None:
        try:
            return self._call(key, lambda client: self._head(client, key))
        except Missing:
            return None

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

        return dict(sorted(self._call(folder, walk).items()))

    def folders(self, folder: str) -> set[str]:
        prefix = f"{self._prefix}{folder}/"

        def look(client: S3Client) -> set[str]:
            pages = self._pages(client, "list_objects_v2", Prefix=prefix, Delimiter="/")
            return {item["Prefix"][len(prefix) : -1] for page in pages for item in page.get("CommonPrefixes", [])}

        return self._call(folder, look)

    def put(self, key: str, data: bytes) -> None:
        self._put(key, data)

    def create(self, key: str, data: bytes | Path) -> bool:
        size = _size(data)
        entry = self.entry(key)
        if entry and (entry.size or not size):  # an empty object counts only if it is meant to be empty
            return False
        if size > _SINGLE_PUT_BYTES and isinstance(data, Path):
            # boto3's multipart upload takes no condition. Racing writers of one key write the same bytes.
            self._call(key, lambda client: self._upload_in_parts(client, key, data))
            return True
        return self._put_if(key, data, entry.tag if entry else None)

    def copy(self, source: str, key: str) -> None:
        entry = self.entry(key)
        if entry and entry.size:
            return
        original: Any = self._at(source)
        in_one = TransferConfig(multipart_threshold=_SINGLE_COPY_BYTES)
        self._call(source, lambda client: client.copy(original, **self._at(key), Config=in_one))

    def replace(self, key: str, data: bytes, tag: str) -> bool:
        try:
            return self.get_tagged(key)[1] == tag and self._put_if(key, data, tag)
        except Missing:
            return False

    def delete(self, keys: Iterable[str]) -> None:
        self._delete([{"Key": self._prefix + key} for key in keys])

    def old_copies(self, remove: bool) -> int:
        def walk(client: S3Client) -> Sequence[dict[str, str]]:
            return [
                {"Key": item["Key"], "VersionId": item["VersionId"]}
                for page in self._pages(client, "list_object_versions", Prefix=self._prefix)
                for item in page.get("Versions", [])
                if not item["IsLatest"]
            ]

        old = self._call("", walk)
        if remove:
            self._delete(old)
        return len(old)

    def sweep(self) -> None:
        """An object appears whole or not at all."""

    def _head(self, client: S3Client, key: str) -> Entry:
        head = client.head_object(**self._at(key))
        return Entry(head["ContentLength"], head["LastModified"].timestamp(), head["ETag"])

    def _pages(self, client: S3Client, operation: Any, **options: str) -> Iterator[Any]:
        for page in client.get_paginator(operation).paginate(Bucket=self._bucket, **options):
            yield page
            if not page["IsTruncated"]:  # which a reply that was cut lacks, and would pass for an empty folder
                return

    def _delete(self, objects: Any) -> None:
        def remove(client: S3Client) -> None:
            for start in range(0, len(objects), 1000):
                batch = objects[start : start + 1000]
                reply = client.delete_objects(Bucket=self._bucket, Delete={"Objects": batch, "Quiet": True})
                for failure in reply.get("Errors", []):
                    raise StorageError(f"Cannot delete {failure['Key']} in {self.uri}: {failure['Code']}.")

        self._call("", remove)

    def _send(self, key: str, data: bytes | Path, **options: Any) -> str | None:
        """One write. Returns None if the store has all of it, and else the tag of the part that it has stored."""
        md5 = _md5(data)

        def write(client: S3Client) -> str:
            with opened(data) as body:
                checksum = base64.b64encode(bytes.fromhex(md5)).decode()
                return client.put_object(**self._at(key), Body=body, ContentMD5=checksum, **options)["ETag"]

        tag = _despite(_Collision, lambda: self._call(key, write))
        if tag.strip('"') == md5:
            return None
        if tag.strip('"') == _EMPTY_MD5:
            return tag
        # Not every tag is an MD5: an encrypted object's is not. A cut always shows in the size.
        entry = self.entry(key)
        if entry and entry.tag == tag and entry.size != _size(data):
            return tag
        return None

    def _upload_in_parts(self, client: S3Client, key: str, path: Path) -> None:
        try:
            client.upload_file(str(path), **self._at(key))
        except S3UploadFailedError as error:
            raise error.__context__ or error from None  # which has S3's code
        if self._head(client, key).size != _size(path):
            client.delete_object(**self._at(key))
            raise self._kept_tearing(key)

    def _put(self, key: str, data: bytes | Path, **options: Any) -> None:
        for _ in range(_MOST_TORN_WRITES):
            if self._send(key, data, **options) is None:
                return
        raise self._kept_tearing(key)

    def _put_if(self, key: str, data: bytes | Path, tag: str | None) -> bool:
        """Write if the object still has this tag, or with None, if there is no object. Returns whether it wrote."""
        if not self._has_conditional_writes():
            return self._put_and_see_who_stands(key, data, tag)
        # Rivals may write the very same bytes, so only a mark tells our write from theirs.
        mark = uuid.uuid4().hex

        def look(client: S3Client) -> _Standing:
            reply = client.get_object(**self._at(key))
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
            except _Conflict:
                # boto3 sends a write again if it was cut, and the second may then lose to the first.
                try:
                    standing = self._call(key, look)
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
                    log.warning("%s has no conditional writes. Let only one run at a time work on it.", self.uri)
            return self._conditional

    def _refuses_writes_that_must_fail(self) -> bool:
        """Some stores say that they have no conditional writes. Others take the condition and ignore it."""
        key = f"work/probe-{uuid.uuid4().hex}"
        self._put(key, b"")
        try:
            for condition in ({"IfNoneMatch": "*"}, {"IfMatch": f'"{"0" * 32}"'}):
                with suppress(_Conflict):
                    self._send(key, b"", **condition)
                    return False
            return True
        except _NoConditions:
            return False
        finally:
            self.delete([key])

    def _put_and_see_who_stands(self, key: str, data: bytes | Path, tag: str | None) -> bool:
        """`_put_if` without the store's help. Racing writers all write, wait for each other, and the last one wins.

        An object also has the marks of those that it has replaced, so a write that another has built on has won too.
        """

        def tag_and_marks(client: S3Client) -> tuple[str, str]:
            head = client.head_object(**self._at(key))
            return head["ETag"], "".join(head["Metadata"].values())

        def look() -> tuple[str | None, str]:
            try:
                return self._call(key, tag_and_marks)
            except Missing:
                return None, ""

        standing_tag, marks = look()
        if standing_tag != tag:
            return False
        mark = uuid.uuid4().hex
        self._put(key, data, Metadata={_WRITE_ID: (mark + marks)[:_MARKS_CHARS]})
        time.sleep(_SETTLE_SECONDS)
        _, marks = look()
        return mark in marks

    def _kept_tearing(self, key: str) -> _Cut:
        return _Cut(f"{self.uri}/{key}: S3 kept storing only a part of what was sent. Try again.")

    def _at(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _call(self, key: str, request: Callable[[S3Client], T]) -> T:
        return _despite(_Cut, lambda: self._call_once(key, request))

    def _call_once(self, key: str, request: Callable[[S3Client], T]) -> T:
        where = f"{self.uri}/{key}"
        reused = self._client is not None
        try:
            client = self._client = self._client or self._connect()
            return unless_given_up(lambda: request(client), where)
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code", "")
            if code in _CREDENTIALS | _FORBIDDEN:
                # boto3 refreshes roles by itself. Keys rotated in a file or a connection need a new client.
                self._client = None
                if reused:
                    return self._call_once(key, request)
            raise self._error_for(code, where) from None
        except NoCredentialsError:
            raise FatalError(f"{where}: no AWS credentials were found. {_KEYS}") from None
        except (ParamValidationError, IncompleteReadError, ResponseStreamingError, KeyError, ValueError) as error:
            if self._client is None or isinstance(error, ParamValidationError):
                raise UsageError(f"{where}: {_LOGIN.sub('', str(error))}") from None
            raise _Cut(f"{where}: S3's replies kept being cut off. Check the network, and try again.") from None
        except (BotoCoreError, Boto3Error) as error:
            raise StorageError(f"{where}: cannot reach S3: {error}") from None

    def _error_for(self, code: str, where: str) -> Exception:
        if code == "400":  # also the answer to a request that was cut
            return _Cut(f"{where}: {_refusal(code)}")
        if code in _CREDENTIALS | _FORBIDDEN:
            return StorageError(f"{where}: {_refusal(code)}")
        if code in _MISSING:
            return Missing(f"{where} does not exist.")
        if code in _TORN:
            return _Cut(f"{where}: S3 kept getting only a part of what was sent ({code}). Try again.")
        if code in ("PreconditionFailed", "412"):
            return _Conflict()
        if code in ("ConditionalRequestConflict", "409"):
            return _Collision(f"{where}: other writes kept colliding with ours ({code}). Try again.")
        if code == "NoSuchBucket":
            return FatalError(f"The bucket {self._bucket!r} does not exist. Create it first.")
        if code == "NotImplemented":
            return _NoConditions(f"{where}: S3 answered {code}.")
        return StorageError(f"{where}: S3 answered {code}.")


def _despite(passing: type[StorageError], work: Callable[[], T]) -> T:
    """Do the work, and try it again a few times while it raises the `passing` error."""
    retrying = Retrying(
        retry=retry_if_exception_type(passing), wait=wait_exponential(0.1, 2), stop=stop_after_attempt(6), reraise=True
    )
    return retrying(work)


def _md5(data: bytes | Path) -> str:
    with opened(data) as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _size(data: bytes | Path) -> int:
    return data.stat().st_size if isinstance(data, Path) else len(data)


def _refusal(code: str) -> str:
    if code == "AccessDenied":
        return f"S3 denied access ({code}). Check the policy of these credentials and of the bucket. {_RIGHTS}"
    if code == "403":
        return f"S3 answered 403: the credentials are wrong, or lack a permission. {_RIGHTS} To use others: {_KEYS}"
    return f"S3 refused the credentials ({code}). {_KEYS}"
