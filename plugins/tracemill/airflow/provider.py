"""The provider entry point. Airflow loads this at every start, so it imports nothing."""

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "tracemill",
        "name": "tracemill",
        "description": "Token-exact reasoning traces from SGLang",
        "connection-types": [
            {
                "connection-type": "sglang",
                "hook-class-name": "tracemill.airflow.hooks.SGLangHook",
                "hook-name": "SGLang",
                "ui-field-behaviour": {
                    "hidden-fields": ["schema", "login", "extra"],
                    "relabeling": {"host": "Server URLs", "port": "Port, if a URL has none", "password": "API key"},
                    "placeholders": {"host": "http://gpu1:30000, http://gpu2:30000"},
                },
            }
        ],
    }
