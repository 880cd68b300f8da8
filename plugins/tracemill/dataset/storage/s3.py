"""Storage under an S3 prefix."""

from __future__ import annotations

import io
import logging
import re
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from tracemill.dataset.storage.base import Entry, Missing, StorageError
from tracemill.dataset.storage.ranges import open_ranges
from tracemill.dataset.storage.shutdown import unless_given_up
from tracemill.errors import FatalError, UsageError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

log = logging.getLogger(__name__)
T = TypeVar("T")

_MISSING = {"NoSuchKey", "404"}
# A HEAD reply has no body, so its errors come as bare status codes.
_CREDENTIALS = {
    *("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId", "SignatureDoesNotMatch"),
    "400",
}
_FORBIDDEN = {"AccessDenied", "403"}
_KEYS = "Set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or name a `connection`."
_RIGHTS = (
    "Reading needs s3:GetObject and s3:ListBucket, without which a missing file is denied too. Writing also needs "
    "s3:PutObject and s3:DeleteObject."
)
_LOGIN = re.compile(r"(?<=Invalid endpoint: ).*@", re.S)
_SINGLE_PUT_BYTES, _SINGLE_COPY_BYTES = 1 << 30, 4 << 30
_WRITE_ID = "tracemill-write"


class _Conflict(Exception):
    """A conditional write lost."""


class _Collision(StorageError):
    """A conditional write met another request for its key. Neither need have won."""


class _NoConditions(StorageError):
    """The store refuses conditional writes."""


class S3Storage:
    remote = True

    def __init__(self, uri: str, connect: Callable[[], S3Client]) -> None:
        self.uri = uri.rstrip("/")
        self._bucket, _, prefix = self.uri.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._connect = connect
        self._client: S3Client | None = None
        self._conditional = True

    def get(self, key: str) -> bytes:
        return self.get_tagged(key)[0]

    def get_tagged(self, key: str, **options: Any) -> tuple[bytes, str]:
        def read(client: S3Client) -> tuple[bytes, str]:
            reply = client.get_object(**self._at(key), **options)
            return reply["Body"].read(), reply["ETag"]

        return self._call(key, read)

    def open(self, key: str) -> BinaryIO:
        size = self._call(key, lambda client: client.head_object(**self._at(key)))["ContentLength"]
        return open_ranges(size, lambda start, end: self.get_tagged(key, Range=f"bytes={start}-{end - 1}")[0])

    def entry(self, key: str) -> Entry | None:
        try:
            head = self._call(key, lambda client: client.head_object(**self._at(key)))
        except Missing:
            return None
        return Entry(head["ContentLength"], head["LastModified"].timestamp(), head["ETag"])

    def exists(self, key: str) -> bool:
        return self.entry(key) is not None

    def list(self, folder: str) -> dict[str, Entry]:
        prefix = self._prefix + (f"{folder.rstrip('/')}/" if folder else "")

        def walk(client: S3Client) -> dict[str, Entry]:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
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
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/")
            return {item["Prefix"][len(prefix) : -1] for page in pages for item in page.get("CommonPrefixes", [])}

        return self._call(folder, look)

    def put(self, key: str, data: bytes) -> None:
        self._call(key, lambda client: client.put_object(**self._at(key), Body=data))

    def create(self, key: str, data: bytes | Path) -> bool:
        if isinstance(data, Path) and data.stat().st_size > _SINGLE_PUT_BYTES:
            # boto3's multipart upload takes no condition. Racing writers of one key write the same bytes.
            if self.exists(key):
                return False
            self._call(key, lambda client: client.upload_file(str(data), **self._at(key)))
            return True
        return self._put_if(key, data, lambda: not self.exists(key), IfNoneMatch="*")

    def copy(self, source: str, key: str) -> None:
        if not self.exists(key):
            original: Any = self._at(source)
            in_one = TransferConfig(multipart_threshold=_SINGLE_COPY_BYTES)
            self._call(source, lambda client: client.copy(original, **self._at(key), Config=in_one))

    def replace(self, key: str, data: bytes, tag: str) -> bool:
        return self._put_if(key, data, lambda: self.get_tagged(key)[1] == tag, IfMatch=tag)

    def delete(self, keys: Iterable[str]) -> None:
        objects: Any = [{"Key": self._prefix + key} for key in keys]

        def remove(client: S3Client) -> None:
            for start in range(0, len(objects), 1000):
                batch = objects[start : start + 1000]
                reply = client.delete_objects(Bucket=self._bucket, Delete={"Objects": batch, "Quiet": True})
                for failure in reply.get("Errors", []):
                    raise StorageError(f"Cannot delete {failure['Key']} in {self.uri}: {failure['Code']}.")

        self._call("", remove)

    def sweep(self) -> None:
        """An object appears whole or not at all."""

    def _put_if(self, key: str, data: bytes | Path, holds: Callable[[], bool], **condition: Any) -> bool:
        # Rivals may write the very same bytes, so only a mark tells our write from theirs.
        mark = {_WRITE_ID: uuid.uuid4().hex}

        def write(client: S3Client) -> None:
            with data.open("rb") if isinstance(data, Path) else io.BytesIO(data) as body:
                client.put_object(**self._at(key), Body=body, Metadata=mark, **(condition if self._conditional else {}))

        try:
            # Looking first also covers stores that refuse or ignore the condition, short of a race.
            if not holds():
                return False
            try:
                self._despite_collisions(key, write)
            except _NoConditions:
                log.warning("%s has no conditional writes. Let only one run at a time publish to it.", self.uri)
                self._conditional = False
                self._call(key, write)
            except _Conflict:
                # boto3 sends a write again if its reply is lost, and the second then loses to the first.
                head = self._call(key, lambda client: client.head_object(**self._at(key)))
                return mark[_WRITE_ID] in head["Metadata"].values()
        except Missing:
            return False
        return True

    @retry(
        retry=retry_if_exception_type(_Collision),
        wait=wait_exponential(0.1, 2),
        stop=stop_after_attempt(6),
        reraise=True,
    )
    def _despite_collisions(self, key: str, write: Callable[[S3Client], None]) -> None:
        self._call(key, write)

    def _at(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _call(self, key: str, request: Callable[[S3Client], T]) -> T:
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
                    return self._call(key, request)
                raise StorageError(f"{where}: {_refusal(code)}") from None
            if code in _MISSING:
                raise Missing(f"{where} does not exist.") from None
            if code == "PreconditionFailed":
                raise _Conflict from None
            if code == "ConditionalRequestConflict":
                raise _Collision(f"{where}: other writes kept colliding with ours ({code}). Try again.") from None
            if code == "NoSuchBucket":
                raise FatalError(f"The bucket {self._bucket!r} does not exist. Create it first.") from None
            kind = _NoConditions if code == "NotImplemented" else StorageError
            raise kind(f"{where}: S3 answered {code}.") from None
        except NoCredentialsError:
            raise FatalError(f"{where}: no AWS credentials were found. {_KEYS}") from None
        except (ParamValidationError, ValueError) as error:
            raise UsageError(f"{where}: {_LOGIN.sub('', str(error))}") from None
        except (BotoCoreError, Boto3Error) as error:
            raise StorageError(f"{where}: cannot reach S3: {error}") from None


def _refusal(code: str) -> str:
    if code == "AccessDenied":
        return f"S3 denied access ({code}). Check the policy of these credentials and of the bucket. {_RIGHTS}"
    if code == "403":
        return f"S3 answered 403: the credentials are wrong, or lack a permission. {_RIGHTS} To use others: {_KEYS}"
    return f"S3 refused the credentials ({code}). {_KEYS}"
