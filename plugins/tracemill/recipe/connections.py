"""Where secrets come from. A recipe only names a connection; its content stays in memory."""

from __future__ import annotations

import base64
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from tracemill.errors import UsageError

if TYPE_CHECKING:
    from botocore.config import Config
    from mypy_boto3_s3 import S3Client


@dataclass(frozen=True)
class Login:
    url: str = ""
    secret: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class SshLogin:
    host: str
    user: str | None = None
    port: int | None = None
    key_file: str | None = None
    host_key: str | None = None
    private_key: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)  # or the key's passphrase


class Connections:
    """Knows the environment only. `tracemill.airflow.connections` adds Airflow's named connections."""

    def login(self, name: str) -> Login:
        raise UsageError(f"The connection {name!r} can only be looked up through Airflow.")

    def ssh_login(self, name: str) -> SshLogin:
        raise UsageError(f"The connection {name!r} can only be looked up through Airflow.")

    def secret(self, name: str | None) -> str | None:
        """A connection's secret. None without a connection, so that the Hub client uses HF_TOKEN or its saved login."""
        return self.login(name).secret if name else None

    def s3_client(self, name: str | None) -> S3Client:
        if name is not None:
            raise UsageError(f"The connection {name!r} can only be looked up through Airflow.")
        import boto3
        from botocore.config import Config

        # A new session each time, so that rewritten credential files are read again.
        config = Config(connect_timeout=10, retries={"mode": "standard", "max_attempts": 3})
        session = boto3.session.Session()
        return suited_to_its_store(lambda defaults: session.client("s3", config=defaults.merge(config)))


def suited_to_its_store(connect: Callable[[Config], S3Client]) -> S3Client:
    """A client that sends boto3's newer checksums only to Amazon: Google's store and older ones reject them."""
    from botocore.config import Config

    client = _guarded(connect(Config()))
    if (urlsplit(client.meta.endpoint_url).hostname or "").endswith((".amazonaws.com", ".amazonaws.com.cn")):
        return client
    names = ("request_checksum_calculation", "response_checksum_validation")
    options: dict[str, Any] = {name: "when_required" for name in names if f"AWS_{name.upper()}" not in os.environ}
    client = _guarded(connect(Config(**options)))
    client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
    return client


def _guarded(client: S3Client) -> S3Client:
    """boto3's errors quote the URL or the header that they are about, so none may come from one with a secret."""
    if "@" in client.meta.endpoint_url:
        raise UsageError(
            "The S3 endpoint's URL has a login in it. Take it out of AWS_ENDPOINT_URL, or the connection's "
            "endpoint_url, and give the keys as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in the connection."
        )
    client.meta.events.register("before-send.s3", _refuse_broken_credentials)
    client.meta.events.register("before-sign.s3", _send_body_at_once)
    return client


def _send_body_at_once(request: Any, **_: Any) -> None:
    """Asking first costs a round trip, and botocore loops for ever if the answer, `100 Continue`, is cut."""
    del request.headers["Expect"]


def _refuse_broken_credentials(request: Any, **_: Any) -> None:
    for header, name in (("Authorization", "AWS_ACCESS_KEY_ID"), ("X-Amz-Security-Token", "AWS_SESSION_TOKEN")):
        if not os.fsdecode(request.headers.get(header, "")).isprintable():
            raise UsageError(
                f"{name}, or its like in a connection or a profile, has a line end or an invisible character in it. "
                "A file that was saved on Windows leaves one. Remove it."
            )


def _add_md5(request: Any, **_: Any) -> None:
    """Deleting in bulk requires a checksum, and older stores know no other."""
    if "Content-MD5" not in request.headers:
        md5 = hashlib.md5(request.body, usedforsecurity=False)
        request.headers["Content-MD5"] = base64.b64encode(md5.digest()).decode()
