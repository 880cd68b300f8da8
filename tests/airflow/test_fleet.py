"""A real Airflow whose GPUs are elsewhere: behind OpenSSH, and in a Slurm cluster."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.airflow import DagRun
from tests.support.browser import log_in, press, shoot
from tests.support.hosts import PASSPHRASE
from tests.support.project import wait_for

pytestmark = [pytest.mark.lengthy, pytest.mark.xdist_group("airflow")]


def launch_on(run, hosts, **launch):
    hosts.give_sglang()
    run.project.set(server={"launch": {"python": None, **launch}, "idle_timeout": 600, "hang_timeout": 600})
    run.trigger()


def test_chunks_share_one_server_over_an_ssh_connection(airflow, hosts, tmp_path):
    fields, config = hosts.connection("gpu2", tmp_path)
    airflow.call("POST", "connections", connection_id="box", **fields | {"extra": json.dumps(fields["extra"])})
    run = DagRun(airflow, "over_ssh", "[gated]", trigger=False)
    launch_on(run, hosts, ssh=[{"connection": "box"}], ssh_config=config)
    run.stuck_chunk()
    assert "http://10.9.0.2:" in airflow.tab(run).text
    run.gate.unlink()
    run.assert_complete()
    assert [start["HOST_NAME"] for start in run.project.starts()] == ["gpu2"]
    assert [task["try_number"] for task in run.tasks("generate")] == [1, 1, 1]
    hosts.assert_nothing_is_left()

    secrets = [PASSPHRASE.encode(), fields["extra"]["private_key"].splitlines()[3].encode()]
    files = [*airflow.home.rglob("*.log"), *run.project.folder.rglob("*"), *(hosts.folder / "home/hosts").rglob("*")]
    assert not [file for file in files if file.is_file() and any(secret in file.read_bytes() for secret in secrets)]


def test_the_tab_shows_the_wait_in_slurms_queue_and_a_stop_cancels_the_job(airflow, page, hosts, slurm):
    stranger = slurm("sbatch", "--parsable", "-N2", "--exclusive", "-o/dev/null", "--wrap=sleep 900").strip()
    run, tab = DagRun(airflow, "queued", "The last question", trigger=False), page.frame_locator("iframe")
    queued = re.compile(r"Waiting in Slurm's queue with job \d+")
    launch_on(run, hosts, ssh=["login"], ssh_config=str(hosts.config), slurm={"partition": "gpu"})
    log_in(page, airflow, f"{run.dag}/runs/{run.id}/plugin/traces")
    expect(tab.locator("#top")).to_contain_text(queued)
    shoot(page, "queued")
    press(tab, "Stop")
    assert run.ends() == "failed"  # since it has no row to publish
    assert slurm.jobs() == {stranger: "RUNNING"} and not run.project.starts()
    expect(tab.locator("#top")).to_contain_text("No prompt was finished before the run ended")
    shoot(page, "stopped-in-queue")

    run = DagRun(airflow, "queued", "The last question")
    page.goto(f"{airflow.url}/{run.dag}/runs/{run.id}/plugin/traces")
    expect(tab.locator("#top")).to_contain_text(queued)
    slurm("scancel", stranger)
    expect(tab.locator("#top")).not_to_contain_text(queued)
    shoot(page, "left-the-queue")
    run.assert_complete()
    assert len(run.project.starts()) == 1
    wait_for(lambda: not slurm.jobs())
    hosts.assert_nothing_is_left()
