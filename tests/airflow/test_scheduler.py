"""Every way of clearing, through the REST API of a real Airflow with a real scheduler."""

import json
import os
import re
import signal
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from tests.support.airflow import COUNT, DagRun
from tests.support.drafters import scripted_drafter
from tests.support.pages import text_in
from tests.support.project import questions, wait_for
from tracemill.launch.agent.folder import ServerFolder
from tracemill.launch.agent.network import port_is_free

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("airflow")]


def failed_run(airflow, name, conf=None):
    run = DagRun(airflow, name, "[denied]", conf)
    assert run.ends() == "failed" and not run.project.storage.exists("latest.json")
    (failed,) = (task for task in run.tasks("generate") if task["state"] == "failed")
    assert failed["try_number"] == 1 and failed["rendered_map_index"].endswith("of 3: 4 prompts")
    run.gate.unlink()
    return run, failed


def test_clearing_one_index(airflow):
    run, failed = failed_run(airflow, "one_index")
    run.clear(task_ids=[["generate", failed["map_index"]]], only_failed=False, include_downstream=True)
    run.assert_complete()
    assert sorted(task["try_number"] for task in run.tasks("generate")) == [1, 1, 2]
    assert run.tasks("stage")[0]["rendered_map_index"] == "one_index"


@pytest.mark.lengthy
def test_clearing_only_failed_tasks_which_skips_the_setup(airflow):
    run, _ = failed_run(airflow, "only_failed")
    airflow.call("POST", f"{run.path}/clear", dry_run=False, only_failed=True)
    run.assert_complete()
    assert run.tasks("start_server")[0]["try_number"] == 1


def test_clearing_a_running_chunk(airflow):
    run = DagRun(airflow, "running", "[gated]")
    chunk = run.stuck_chunk()
    run.clear(task_ids=[["generate", chunk["map_index"]]], only_failed=False, include_downstream=True)
    wait_for(lambda: not psutil.pid_exists(chunk["pid"]), 60)
    run.gate.unlink()
    run.assert_complete()
    assert sorted(task["try_number"] for task in run.tasks("generate")) == [1, 1, 2]


@pytest.mark.lengthy
def test_clearing_the_whole_run_after_a_recipe_edit(airflow):
    run, _ = failed_run(airflow, "whole", {"sources": ["whole"]})
    # The run keeps the settings that it began with, though its form names a source that is gone.
    run.project.set(sampling={"seed": 9}, sources=[{"path": "whole.jsonl", "name": "renamed"}])
    for _ in range(2):  # once failed, once published
        airflow.call("POST", f"{run.path}/clear", dry_run=False, only_failed=False)
        run.assert_complete()


@pytest.mark.lengthy
def test_a_run_marked_failed_stays_red_and_frees_its_server(airflow):
    run = DagRun(airflow, "marked_failed", "[gated]")
    run.stuck_chunk()
    airflow.call("PATCH", run.path, state="failed")
    assert run.ends() == "failed"
    wait_for(lambda: not any(folder.state().running for folder in ServerFolder.launched()), 60)
    run.gate.unlink()
    airflow.call("POST", f"{run.path}/clear", dry_run=False, only_failed=True)
    run.assert_complete()


@pytest.mark.lengthy
@pytest.mark.parametrize(("state", "action", "rows"), [("success", "retry", COUNT), ("failed", "stop", COUNT - 1)])
def test_the_buttons_rescue_a_run_that_was_marked(airflow, state, action, rows):
    run = DagRun(airflow, f"then_{action}", "[gated]")
    chunk = run.stuck_chunk()
    airflow.call("PATCH", run.path, state=state)
    assert run.ends() == "failed"
    wait_for(lambda: not psutil.pid_exists(chunk["pid"]), 60)
    run.gate.unlink()
    assert airflow.steer(run, action).status_code == 204 and run.ends() == "success"
    run.project.assert_matches(run.project.ledger(), rows)


def test_a_killed_worker_is_retried_and_xcom_holds_only_references(airflow):
    run = DagRun(airflow, "worker_killed", "[gated]", trigger=False)
    run.project.set(server={"idle_timeout": 600})  # however long the retry takes to begin, it finds the server up
    run.trigger()
    os.kill(run.stuck_chunk()["pid"], signal.SIGKILL)
    wait_for(lambda: 2 in [task["try_number"] for task in run.tasks("generate")], 120)
    run.gate.unlink()
    run.assert_complete()
    assert len(run.project.starts()) == 1
    xcom = airflow.call("GET", f"{run.path}/taskInstances/prepare/xcomEntries/run")["value"]
    assert len(json.dumps(xcom)) < 300


@pytest.mark.lengthy
def test_a_schedule_runs_only_the_slots_that_are_due_and_a_typo_moves_no_task(airflow):
    run = DagRun(airflow, "scheduled", "Plain", trigger=False)
    project = run.project.set(server={"queue": "gpu"})

    def save_schedule(seconds_from_now):
        slot = datetime.now(UTC) + timedelta(seconds=seconds_from_now)
        schedule = f"{slot.minute} {slot.hour} * * * {slot.second}"
        project.set(schedule=schedule)
        wait_for(lambda: airflow.call("GET", run.dag)["timetable_summary"] == schedule, 90)
        return slot

    def scheduled():
        return airflow.call("GET", f"{run.dag}/dagRuns?run_type=scheduled")["dag_runs"]

    save_schedule(-60)
    assert not scheduled() and "before this schedule was saved" in airflow.data_set_tab(run.dag_id).text

    airflow.call("PATCH", run.dag, is_paused=True)
    slot = save_schedule(60)
    wait_for(lambda: datetime.now(UTC) > slot, 90)
    airflow.call("PATCH", run.dag, is_paused=False)
    run.trigger({"trial_rows": 2})
    assert run.ends() == "success" and not scheduled()
    assert len(project.ledger()) == 2 and not project.storage.exists("latest.json")
    assert "was skipped: the DAG was paused" in airflow.data_set_tab(run.dag_id).text

    save_schedule(60)
    run.id = wait_for(scheduled, 120)[0]["dag_run_id"]
    wait_for(lambda: run.tasks("prepare")[0]["state"] == "success", 90)
    airflow.call("PATCH", run.dag, is_paused=True)
    project.set(samplng={})
    wait_for(lambda: "broken recipe" in str(airflow.call("GET", run.dag)["tags"]), 90)
    airflow.call("PATCH", run.dag, is_paused=False)
    assert run.ends() == "success"
    assert {task["queue"] for name in ("generate", "stop_server") for task in run.tasks(name)} == {"gpu"}
    project.set(samplng=None, schedule=None)
    run.assert_complete()


def test_only_a_new_latest_version_triggers_training_and_housekeeping_tidies_up(airflow):
    def events():
        return airflow.call("GET", "assets/events?source_dag_id=tracemill_qwen3-8b")["asset_events"]

    def trained_by_hand(name):
        airflow.call("POST", "dags/train_drafter/dagRuns", dag_run_id=name, logical_date=None, conf={"seconds": 0})
        wait_for(lambda: airflow.call("GET", f"dags/train_drafter/dagRuns/{name}")["end_date"], 240)
        return airflow.call("GET", f"dags/train_drafter/dagRuns/{name}")["state"]

    airflow.call("PATCH", "dags/train_drafter", is_paused=False)
    model, current = airflow.home / "model", airflow.home / "drafters/qwen3-8b/current"
    scripted_drafter(airflow.home / "to-train", model, 0.3)
    run = DagRun(airflow, "qwen3-8b", "Plain")
    run.assert_complete()
    wait_for(current.exists, 240)
    (event,), project = events(), run.project
    assert event["extra"]["uri"] == f"{project.recipe.uri}/versions/{project.manifest.version}"
    assert event["extra"]["counts"]["published"] == COUNT
    idle = "No server is running."
    assert (airflow.home / "trained").read_text() == 2 * f"prepare-data {idle} serve\n" + f"train {idle} serve\n"
    assert port_is_free("127.0.0.1", 8000)

    for chance, is_better in ((0.95, True), (0.6, False)):
        before = current.resolve()
        scripted_drafter(airflow.home / "to-train", model, chance)
        assert trained_by_hand(f"with_{chance}") == "success" and (current.resolve() != before) is is_better
    assert json.loads((current / "config.json").read_text())["scripted"]["drafts"] == {"": 0.95}
    assert len(re.findall("<b style", airflow.data_set_tab(run.dag_id).text)) == 3
    ledger = project.folder / "ledger"
    ledger.write_text("".join(ledger.read_text().splitlines(keepends=True)[:COUNT]))  # without the evaluations' replies

    run.clear(task_ids=["publish"], only_failed=False, include_downstream=True)
    run.assert_complete()
    unchanged = DagRun(airflow, "qwen3-8b", "Plain")
    unchanged.assert_complete()
    assert len(events()) == 1 and unchanged.tasks("generate")[0]["state"] == "skipped"

    project.set(output={"shard_mb": 1}, retention={"keep": 1}).run()
    airflow.call("PATCH", "dags/tracemill-housekeeping", is_paused=False)
    airflow.call("POST", "dags/tracemill-housekeeping/dagRuns", logical_date=None)
    wait_for(lambda: len(list(project.folder.glob("out/*/versions/*"))) == 1, 90)
    assert len(project.rows()) == COUNT


@pytest.mark.lengthy
def test_a_run_is_tuned_from_the_form_and_its_tab_has_the_table(airflow):
    run = DagRun(airflow, "tuned", "Plain", trigger=False)
    script = {"batching": {"step": 0.02}, "with_flag": {f"max_running_requests={n}": {"die": "no"} for n in (64, 128)}}
    run.project.launch(script, args={"max_running_requests": 8}).prompts(questions(4000))
    run.project.set(generate={"chunk_size": 4000})
    run.trigger({"tune_hours": 0.05})
    assert run.ends() == "success" and len(run.project.rows()) == 4000
    page = text_in(airflow.tab(run).text)
    assert "as in the recipe" in page and "over try 1" in page and "args: max_running_requests: 32" in page
    assert "--max-running-requests 32 " in " ".join(run.project.starts()[-1]["argv"])


@pytest.mark.lengthy
def test_a_wrong_value_is_refused_by_the_form_or_by_the_first_task(airflow):
    with pytest.raises(AssertionError, match="top_p"):
        airflow.call("POST", "dags/tracemill_form/dagRuns", logical_date=None, conf={"top_p": 7})
    run = DagRun(airflow, "form", "Plain", conf={"server": {"launch": {"python": "/bin/evil"}}})
    assert run.ends() == "failed" and run.tasks("prepare")[0]["try_number"] == 1
    assert "server: unknown key" in airflow.tab(run).text and not run.project.starts()
    wait_for(lambda: (airflow.home / "notified").exists())
    run = DagRun(airflow, "form", "Plain", conf={"trial_rows": 3})
    assert run.ends() == "success" and "12 prompts, about" in airflow.tab(run).text
    assert len(run.project.ledger()) == 3 and not run.project.storage.exists("latest.json")
    wait_for(lambda: (airflow.home / "notified").read_text() == "failed\nfinished\n")


@pytest.mark.lengthy
def test_the_connection_type_and_a_dag_composed_of_the_operators(airflow, serve):
    server = serve(api_key="hush-hush")
    connection = {"connection_id": "sglang_default", "conn_type": "sglang", "host": server.url, "password": "wrong"}
    assert "API key is missing or wrong" in airflow.call("POST", "connections/test", **connection)["message"]
    connection["password"] = "hush-hush"
    assert airflow.call("POST", "connections/test", **connection)["status"] is True
    airflow.call("POST", "connections", **connection)

    dag, project = "dags/approve_before_publish", airflow.projects["reviewed"]

    def task(run, task_id):
        return airflow.call("GET", f"{run}/taskInstances/{task_id}")

    def awaiting_approval(run_id):
        airflow.call("POST", f"{dag}/dagRuns", dag_run_id=run_id, logical_date=None)
        # An answer fails the task if it comes before the scheduler has seen the task's process end.
        seen = f"TaskInstance Finished: dag_id=approve_before_publish, task_id=approve, run_id={run_id},"
        wait_for(lambda: seen.encode() in (airflow.home / "airflow/scheduler.log").read_bytes(), 180)
        assert task(f"{dag}/dagRuns/{run_id}", "approve")["state"] == "awaiting_input"
        return f"{dag}/dagRuns/{run_id}"

    # The shipped DAGs' `finish` makes up for a skipped `publish`. Here that would pass over the approval.
    run = awaiting_approval("never_approved")
    airflow.call("PATCH", f"{run}/taskInstances/approve", new_state="skipped")
    wait_for(lambda: airflow.call("GET", run)["state"] == "failed", 90)
    assert task(run, "publish")["state"] == "skipped"
    airflow.call("POST", f"{run}/clear", dry_run=False, only_failed=True)
    wait_for(lambda: task(run, "finish")["try_number"] == 2 and task(run, "finish")["state"] == "failed", 90)

    run = awaiting_approval("approved")
    assert len(server.ledger) == 5 and not project.storage.exists("latest.json")
    airflow.call("PATCH", f"{run}/taskInstances/approve/-1/hitlDetails", chosen_options=["Approve"], params_input={})
    wait_for(lambda: airflow.call("GET", run)["state"] == "success", 90)
    project.assert_matches(server.ledger, 5)
    assert not [path for path in airflow.home.rglob("*.log") if "hush-hush" in path.read_text()]
