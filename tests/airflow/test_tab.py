"""The Traces tab's routes. Airflow's built-in login has no rights by DAG, so these tests bring their own."""

import subprocess
import sys

from tracemill.airflow import embedded
from tracemill.steps.prepare import prepare

SIGNED_IN = """
from types import SimpleNamespace
from airflow.api_fastapi.core_api import security
from fastapi.testclient import TestClient
from tracemill.airflow import tab

security.DagModel.get_team_name = lambda dag_id: None
rights = SimpleNamespace(is_authorized_dag=lambda details, **_: details.id == "mine")
security.get_auth_manager = lambda: rights
tab.app.dependency_overrides[security.get_user] = lambda: SimpleNamespace(get_name=lambda: "someone")
"""
ACCESS = """
tab.tasks.run_state = lambda dag_id, run_id: tab.tasks.RunState()
tab.tasks.dag_facts = lambda dag_id: tab.tasks.DagFacts(None, None, None)
client, stop = TestClient(tab.app), {"X-Tracemill-Action": "stop"}
paths = ("/mine/run", "/theirs/run", "/theirs/run?dag_id=mine", "/mine", "/theirs", "/theirs?dag_id=mine")
read = [client.get(path).status_code for path in paths]
print(*read, [client.post(path, headers=stop).status_code for path in ("/mine/run", "/theirs/run?dag_id=mine")])
"""
NEW_RUN = """
import sys
recipe, uri, run = sys.argv[1:]
conf = {"trial_rows": 2, "our_own": 1, "gone": True}
tab.tasks.dag_facts = lambda dag_id: tab.tasks.DagFacts(recipe, None, None, params=["trial_rows", "our_own"])
tab.tasks.start_run = lambda dag_id, conf, *_: print(conf)
client = TestClient(tab.app)
for ref in ({"uri": uri, "connection": None, "run": run}, None):
    state = tab.tasks.RunState(ref, "failed", ours=True, failures=["It failed."], conf=conf, takes_runs=True)
    tab.tasks.run_state = lambda dag_id, run_id: state
    page = client.get("/mine/run").text
    print(">Start a new run<" in page, "A new run would be refused" in page)
    client.post("/mine/run", headers={"X-Tracemill-Action": "new"})
"""
PRUNED = """
import sys
tab.tasks.run_state = lambda dag_id, run_id: tab.tasks.RunState({"uri": sys.argv[1], "connection": None, "run": "gone"})
page = TestClient(tab.app).get("/mine/run").text
print("It was pruned" in page, 'href="?view=versions"' in page)
"""


def printed(tmp_path, script, *arguments):
    command = [sys.executable, "-c", SIGNED_IN + script, *arguments]
    result = subprocess.run(command, env=embedded.environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [line for line in result.stdout.splitlines() if "HTTP Request" not in line]


def test_access_is_checked_for_the_dag_in_the_path(tmp_path):
    assert printed(tmp_path, ACCESS)[-1] == "200 403 403 200 403 403 [409, 403]"


def test_a_new_run_drops_a_field_that_has_gone_but_not_one_that_was_never_accepted(project, tmp_path):
    run = prepare(project.recipe)
    assert printed(tmp_path, NEW_RUN, project.path, project.recipe.uri, run.id)[-4:] == [
        "True False",
        "{'trial_rows': 2, 'our_own': 1}",
        "False True",
        "{'trial_rows': 2, 'our_own': 1, 'gone': True}",
    ]


def test_a_pruned_runs_tab_leads_to_the_versions(project, tmp_path):
    assert printed(tmp_path, PRUNED, project.recipe.uri)[-1] == "True True"
