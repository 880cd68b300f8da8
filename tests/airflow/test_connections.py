import json
import socket

import pytest

from tracemill.airflow.connections import AirflowConnections


@pytest.mark.parametrize(
    ("host", "urls"),
    [
        ("gpu1,gpu2", "http://gpu1:30000,http://gpu2:30000"),
        ("https://gpu1/v, http://gpu2:81", "https://gpu1:30000/v,http://gpu2:81"),
    ],
)
def test_each_host_gets_the_connections_scheme_and_port(monkeypatch, own_home, host, urls):
    monkeypatch.setenv("AIRFLOW_HOME", str(own_home))
    monkeypatch.setenv("AIRFLOW_CONN_FLEET", json.dumps({"conn_type": "sglang", "host": host, "port": 30000}))
    assert AirflowConnections().login("fleet").url == urls


def test_a_connection_test_gives_up_on_a_server_that_never_answers(monkeypatch, own_home):
    monkeypatch.setenv("AIRFLOW_HOME", str(own_home))
    from tracemill.airflow import hooks  # which imports Airflow

    monkeypatch.setattr(hooks, "_ANSWER_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("AIRFLOW_CONN_FROZEN", json.dumps({"conn_type": "sglang", "host": url}))
        passed, message = hooks.SGLangHook("frozen").test_connection()
    assert not passed and message.startswith(f"{url} has not answered within 0.2 s")


@pytest.mark.parametrize(
    ("extra", "endpoint", "checksums"),
    [
        ({}, "https://s3.eu-west-1.amazonaws.com", "when_supported"),
        ({"endpoint_url": "http://127.0.0.1:8"}, "http://127.0.0.1:8", "when_required"),
    ],
)
def test_a_named_s3_connection_does_not_take_the_environments_endpoint(
    monkeypatch, own_home, extra, endpoint, checksums
):
    extra = {"region_name": "eu-west-1", "config_kwargs": {"read_timeout": 7}, **extra}
    monkeypatch.setenv("AIRFLOW_HOME", str(own_home))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv(
        "AIRFLOW_CONN_LAKE", json.dumps({"conn_type": "aws", "login": "a", "password": "b", "extra": extra})
    )
    made = AirflowConnections().s3_client("lake").meta  # no request is sent
    assert (made.endpoint_url, made.config.request_checksum_calculation) == (endpoint, checksums)
    assert made.config.read_timeout == 7
