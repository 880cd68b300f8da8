"""What tracemill adds to Airflow. Every Airflow process loads this, so the pages' code loads on first use."""

import asyncio
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from airflow.configuration import conf
from airflow.plugins_manager import AirflowPlugin

from tracemill.airflow.empty_port import EmptyPort
from tracemill.airflow.timetable import SkipMissedSlots

_PREFIX = "/tracemill"


@cache
def _page() -> Any:
    from tracemill.airflow.tab import app

    return app


async def _serve(scope: Any, receive: Any, send: Any) -> None:
    app = await asyncio.to_thread(_page)  # the import takes seconds, which no other request should wait for
    await app(scope, receive, send)


def _base_path() -> str:
    """Where Airflow is mounted, behind a proxy."""
    return urlsplit(conf.get("api", "base_url", fallback="")).path.rstrip("/")


class TracemillPlugin(AirflowPlugin):
    name = "tracemill"
    fastapi_apps = [{"app": _serve, "url_prefix": _PREFIX, "name": "tracemill"}]
    fastapi_root_middlewares = [{"middleware": EmptyPort, "name": "tracemill"}]
    timetables = [SkipMissedSlots]
    external_views = [
        {
            "name": "Data set",
            "destination": "dag",
            "url_route": "dataset",
            "href": f"{_base_path()}{_PREFIX}/{{DAG_ID}}",
        },
        {
            "name": "Traces",
            "destination": "dag_run",
            "url_route": "traces",
            "href": f"{_base_path()}{_PREFIX}/{{DAG_ID}}/{{RUN_ID}}",
        },
    ]
