"""Requests below one S3 prefix: the client, its retries, and S3's errors as ours.

A reply that is cut within its headers looks whole to boto3, so each request reads a field that such a reply lacks.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from boto3.exceptions import Boto3Error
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
from tracemill.storage.base import Entry, Missing, StorageError
from tracemill.storage.shutdown import unless_given_up

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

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


class Conflict(Exception):
    """A conditional write lost."""


class Collision(StorageError):
    """A conditional write met another request for its key. Neither need have won."""


class Cut(StorageError):
    """A request or its reply did not arrive whole."""


class NoConditions(StorageError):
    """The store refuses conditional writes."""


class Bucket:
    """Its keys are relative to the URI's prefix."""

    def __init__(self, uri: str, connect: Callable[[], S3Client]) -> None:
        self.uri = uri.rstrip("/")
        self.name, _, prefix = self.uri.removeprefix("s3://").partition("/")
        self.prefix = f"{prefix}/" if prefix else ""
        self._connect = connect
        self._client: S3Client | None = None

    def entry(self, key: str) -> Entry | None:
        try:
            return self.call(key, lambda client: self.head(client, key))
        except Missing:
            return None

    def head(self, client: S3Client, key: str) -> Entry:
        head = client.head_object(**self.at(key))
        return Entry(head["ContentLength"], head["LastModified"].timestamp(), head["ETag"])

    def delete(self, objects: Any) -> None:
        def remove(client: S3Client) -> None:
            for start in range(0, len(objects), 1000):
                batch = objects[start : start + 1000]
                reply = client.delete_objects(Bucket=self.name, Delete={"Objects": batch, "Quiet": True})
                for failure in reply.get("Errors", []):
                    raise StorageError(f"Cannot delete {failure['Key']} in {self.uri}: {failure['Code']}.")

        self.call("", remove)

    def at(self, key: str) -> dict[str, Any]:
        return {"Bucket": self.name, "Key": self.prefix + key}

    def call(self, key: str, request: Callable[[S3Client], T]) -> T:
        return despite(Cut, lambda: self._call_once(key, request))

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
            raise Cut(f"{where}: S3's replies kept being cut off. Check the network, and try again.") from None
        except (BotoCoreError, Boto3Error) as error:
            raise StorageError(f"{where}: cannot reach S3: {error}") from None

    def _error_for(self, code: str, where: str) -> Exception:
        if code == "400":  # also the answer to a request that was cut
            return Cut(f"{where}: {_refusal(code)}")
        if code in _CREDENTIALS | _FORBIDDEN:
            return StorageError(f"{where}: {_refusal(code)}")
        if code in _MISSING:
            return Missing(f"{where} does not exist.")
        if code in _TORN:
            return Cut(f"{where}: S3 kept getting only a part of what was sent ({code}). Try again.")
        if code in ("PreconditionFailed", "412"):
            return Conflict()
        if code in ("ConditionalRequestConflict", "409"):
            return Collision(f"{where}: other writes kept colliding with ours ({code}). Try again.")
        if code == "NoSuchBucket":
            return FatalError(f"The bucket {self.name!r} does not exist. Create it first.")
        if code == "NotImplemented":
            return NoConditions(f"{where}: S3 answered {code}.")
        return StorageError(f"{where}: S3 answered {code}.")


def despite(passing: type[StorageError], work: Callable[[], T]) -> T:
    """Do the work, and try it again a few times while it raises the `passing` error."""
    retrying = Retrying(
        retry=retry_if_exception_type(passing), wait=wait_exponential(0.1, 2), stop=stop_after_attempt(6), reraise=True
    )
    return retrying(work)


def _refusal(code: str) -> str:
    if code == "AccessDenied":
        return f"S3 denied access ({code}). Check the policy of these credentials and of the bucket. {_RIGHTS}"
    if code == "403":
        return f"S3 answered 403: the credentials are wrong, or lack a permission. {_RIGHTS} To use others: {_KEYS}"
    return f"S3 refused the credentials ({code}). {_KEYS}"
