"""Who may open the Traces tab. Airflow's built-in login has no rights by DAG, so this test brings its own."""

import subprocess
import sys

from tracemill.airflow import embedded

SCRIPT = """
from types import SimpleNamespace
from airflow.api_fastapi.core_api import security
from fastapi.testclient import TestClient
from tracemill.airflow import tab

security.DagModel.get_team_name = lambda dag_id: None
rights = SimpleNamespace(is_authorized_dag=lambda details, **_: details.id == "mine")
security.get_auth_manager = lambda: rights
tab.app.dependency_overrides[security.get_user] = lambda: "someone"
tab.tasks.run_state = lambda dag_id, run_id: tab.tasks.RunState()
tab.tasks.dag_facts = lambda dag_id: tab.tasks.DagFacts(None, None, None)
client, stop = TestClient(tab.app), {"X-Tracemill-Action": "stop"}
paths = ("/mine/run", "/theirs/run", "/theirs/run?dag_id=mine", "/mine", "/theirs", "/theirs?dag_id=mine")
read = [client.get(path).status_code for path in paths]
print(*read, [client.post(path, headers=stop).status_code for path in ("/mine/run", "/theirs/run?dag_id=mine")])
"""


def test_access_is_checked_for_the_dag_in_the_path(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=embedded.environment(tmp_path), capture_output=True, text=True
    )
    assert result.stdout.endswith("200 403 403 200 403 403 [409, 403]\n"), result.stderr
