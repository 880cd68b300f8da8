"""Secrets from Airflow's connections. Airflow is imported only when a recipe names one."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from tracemill.errors import UsageError
from tracemill.recipe.connections import Connections, Login, SshLogin, suited_to_its_store

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


class AirflowConnections(Connections):
    def login(self, name: str) -> Login:
        connection = _connection(name)
        scheme = "https" if "https" in (connection.schema, connection.conn_type) else "http"
        hosts = [host.strip() for host in (connection.host or "").split(",") if host.strip()]
        urls = [urlsplit(host if "://" in host else f"{scheme}://{host}") for host in hosts]
        if connection.port:
            urls = [
                u if re.search(r":\d+$", u.netloc) else u._replace(netloc=f"{u.netloc}:{connection.port}") for u in urls
            ]
        return Login(",".join(url.geturl() for url in urls), connection.password or None)

    def ssh_login(self, name: str) -> SshLogin:
        """The fields of the SSH provider's connections, without that provider."""
        connection = _connection(name)
        if not connection.host:
            raise UsageError(f"The connection {name!r} has no host. Give it one, such as gpu1.")
        extra = connection.extra_dejson
        keys = {field: extra.get(field) for field in ("key_file", "host_key", "private_key")}
        password = extra.get("private_key_passphrase") or connection.password
        return SshLogin(connection.host.strip(), connection.login, connection.port, password=password, **keys)

    def s3_client(self, name: str | None) -> S3Client:
        if name is None:
            return super().s3_client(None)
        from airflow.providers.amazon.aws.hooks.s3 import S3Hook
        from botocore.config import Config

        _connection(name)  # the hook would silently fall back on the environment's keys
        own = S3Hook(aws_conn_id=name).config
        # That variable is the default store's. boto3 would send this connection's requests there too, not to Amazon.
        if os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL_S3"):
            own = Config(ignore_configured_endpoint_urls=True).merge(own)  # type: ignore[call-arg]
        return suited_to_its_store(
            lambda defaults: cast("S3Client", S3Hook(aws_conn_id=name, config=defaults.merge(own)).get_conn())
        )


def _connection(name: str) -> Any:
    from airflow.sdk import BaseHook
    from airflow.sdk.exceptions import AirflowNotFoundException

    try:
        return BaseHook.get_connection(name)
    except AirflowNotFoundException:
        raise UsageError(
            f"There is no Airflow connection {name!r}. Set AIRFLOW_CONN_{name.upper()}, or, for DAG runs only, add it "
            "under Admin > Connections."
        ) from None
