"""Launching under a real Slurm, from its login node or through it."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.drafters import scripted_drafter
from tests.support.project import TRACEMILL, cli, not_in_ci, questions, wait_for
from tracemill.errors import TracemillError, UsageError
from tracemill.launch.agent.slurm import _is_hopeless
from tracemill.launch.host_refs import remembered
from tracemill.steps.run import current_run
from tracemill.steps.tune import tune_recipe
from tracemill.web import render_report

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hosts")]


def test_a_job_waits_in_the_queue_is_submitted_again_and_is_cancelled_alone(remote, hosts, slurm, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not for the cluster")
    stranger = slurm("sbatch", "--parsable", "-N2", "--exclusive", "-o/dev/null", "--wrap=sleep 600").strip()
    project = remote(["login"], {"delay": 0.5}, slurm={"partition": "gpu", "time": "30m"}).prompts(questions(24))
    assert "sbatch --nodes=1 --ntasks-per-node=1 --partition=gpu --time=30" in cli("check", project.path)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.set(generate={"concurrency": 2}).run)
        wait_for(lambda: running.done() or "Waiting in Slurm's queue" in cli("status", project.path), 60)
        run = current_run(project.storage, None)
        assert "queue with job" in render_report(run.folder, run.settings)
        assert "is pending" in cli("server", "status")
        slurm("scancel", stranger)
        wait_for(lambda: running.done() or project.ledger(), 90)
        (ours,) = slurm.jobs()
        # Others on the cluster can reach its port, but not use it.
        _, address, _, port = project.starts()[0]["argv"][-6:-2]
        ask = [sys.executable, "-c", f"import urllib.request as u; u.urlopen('http://{address}:{port}/v1/models')"]
        assert "401" in subprocess.run([*hosts.inside("login"), *ask], capture_output=True, text=True).stderr
        stranger = slurm("sbatch", "--parsable", "--hold", "-o/dev/null", "--wrap=true").strip()
        slurm("scancel", ours)
        running.result()
    project.assert_matches(project.ledger(), 24)
    assert len(project.starts()) == 2 and slurm.jobs() == {stranger: "PENDING"}
    assert "server_args=" in cli("server", "logs", project.path)
    assert remembered() == []
    hosts.assert_nothing_is_left()


@pytest.mark.lengthy
def test_tuning_keeps_one_job_for_all_its_tries(remote, hosts, slurm, monkeypatch):
    monkeypatch.setattr("tracemill.steps.tune._SLICES_IN_ALL", 12_000)
    script = {"batching": {"step": 0.02}, "with_flag": {"max_running_requests=32": {"die": "out of memory"}}}
    project = remote(["login"], script, slurm={}, device="gpu", args={"max_running_requests": 8})
    before = int(slurm("sbatch", "--parsable", "-o/dev/null", "--wrap=true"))
    tuning = tune_recipe(project.prompts(questions(60, "[long]")).recipe, 3600)
    assert [bool(each.failure) for each in tuning.tries[:3]] == [False, True, False]
    assert not slurm.jobs()
    assert int(slurm("sbatch", "--parsable", "-o/dev/null", "--wrap=true")) == before + 2
    hosts.assert_nothing_is_left()


def test_two_nodes_from_the_login_node_itself(remote, hosts, slurm):
    project = remote([], ssh_config=None, python=sys.executable, slurm={}, nodes=2, args={"tp_size": 2})
    env = ["env", f"SLURM_CONF={slurm.config}", "AWS_SECRET_ACCESS_KEY=hush", "SGLANG_API_KEY=hush"]
    subprocess.run([*hosts.inside("login"), *env, TRACEMILL, "run", project.path], check=True)
    project.assert_matches(project.ledger(), 5)
    assert len(project.starts()) == 2 and not slurm.jobs()
    for start in project.starts():
        assert "--dist-init-addr 10.9.0.1:" in " ".join(start["argv"])
        assert not {"AWS_SECRET_ACCESS_KEY", "SGLANG_API_KEY"} & set(start["env"])
    hosts.assert_nothing_is_left()


@pytest.mark.lengthy
def test_a_drafter_is_evaluated_in_one_job_and_the_plain_model_timed_in_another(remote, hosts, slurm, model, tmp_path):
    drafter = scripted_drafter(tmp_path / "drafter", model("qwen3"), megabytes=3)
    project = remote(["login"], slurm={}).set(generate={"concurrency": 4})
    assert "times as many" in cli("evaluate", project.path, "--drafter", drafter, "--seconds", 1)
    assert ["--speculative-algorithm" in start["argv"] for start in project.starts()] == [True, False]
    assert not slurm.jobs()
    hosts.assert_nothing_is_left()


def test_a_job_whose_worker_is_killed_ends_by_itself(remote, hosts, slurm):
    project = remote(["login"], {"delay": 600}, slurm={}).set(server={"idle_timeout": 6})
    with subprocess.Popen([TRACEMILL, "run", project.path]) as client:
        wait_for(lambda: project.storage.list("work/sessions"), 90)
        client.kill()
    assert slurm.jobs()
    wait_for(lambda: not slurm.jobs(), 60)
    hosts.assert_nothing_is_left()


def test_jobs_that_end_before_anything_is_generated_are_bounded(remote, hosts, slurm):
    project = remote(["login"], {"load_seconds": 600}, slurm={}, max_restarts=1)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        for count in (1, 2):
            wait_for(lambda count=count: running.done() or len(project.starts()) == count, 60)
            slurm("scancel", *slurm.jobs())
        with pytest.raises(TracemillError, match=r"2 Slurm jobs in a row .* raise server\.launch\.slurm\.time"):
            running.result()
    hosts.assert_nothing_is_left()


def test_a_job_in_a_hidden_partition_is_seen_and_cancelled(remote, hosts, slurm):
    hosts.folder.chmod(0o711)
    (squeue := hosts.folder / "login/bin/squeue").write_text(  # root would see every partition
        f'#!/bin/sh\nexec setpriv --reuid=65534 {shutil.which("squeue")} "$@"\n'
    )
    squeue.chmod(0o755)
    try:
        project = remote(["login"], slurm={"partition": "hidden"})
        project.run()
    finally:
        squeue.unlink()
    project.assert_matches(project.ledger(), 5)
    assert len(slurm("squeue", "-h", "--states=all", "--partition=hidden").splitlines()) == 1 and not slurm.jobs()


@pytest.mark.parametrize(
    ("job", "given"),
    [
        ({"gpus": 2}, "8 32000M"),
        ({"gpus": 4, "partition": "less-memory"}, "4 16000M"),
        not_in_ci({"args": {"gres": "gpu:2"}}, "8 32000M"),
        not_in_ci({"gpus": 4, "partition": "few-cpus"}, "8 32000M"),
        not_in_ci({"gpus": 4, "partition": "least-memory"}, "1 1000M"),
        not_in_ci({"gpus": 2, "args": {"cpus_per_gpu": 3, "mem_per_cpu": 500}}, "6 500M"),
    ],
)
def test_a_job_gets_as_much_of_its_gpus_share_of_the_node_as_it_may(remote, hosts, slurm, job, given):
    for name in ("gpu1", "gpu2"):
        hosts.give_gpus(name, 4)
    project = remote(["login"], slurm=job)
    cli("server", "start", project.path)
    assert slurm("squeue", "-h", "-o%C %m").strip() == given
    cli("server", "stop")
    assert not slurm.jobs()


def test_check_shows_the_cpus_and_memory_that_a_job_would_ask_for(remote, hosts, slurm):
    output = cli("check", remote(["login"], slurm={"gpus": 2}).path)
    assert "--gres=gpu:2 --cpus-per-task=8 --mem=32000M\n" in output and not slurm.jobs()


@pytest.mark.lengthy
def test_a_job_waits_out_maintenance(remote, slurm, caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setattr("tracemill.launch.waiting._REPORT_SECONDS", 0)
    slurm("scontrol", "update", "NodeName=gpu2", "State=DRAIN", "Reason=maintenance")
    project = remote(["login"], slurm={}, nodes=2, args={"tp_size": 2})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        try:
            wait_for(lambda: running.done() or "DRAINED" in caplog.text, 90)
        finally:
            slurm("scontrol", "update", "NodeName=gpu2", "State=RESUME")
        running.result()
    project.assert_matches(project.ledger(), 5)


def test_a_limit_of_only_one_of_a_jobs_partitions_is_waited_out(remote, slurm, caplog, monkeypatch):
    """Slurm gives the reason of either partition, so the real job may never show the limit."""
    assert _is_hopeless("PartitionTimeLimit", "gpu", "2") and not _is_hopeless("PartitionTimeLimit", "gpu,hidden", "2")
    caplog.set_level("INFO")
    monkeypatch.setattr("tracemill.launch.waiting._REPORT_SECONDS", 0)
    stranger = slurm("sbatch", "--parsable", "-N2", "--exclusive", "-o/dev/null", "--wrap=sleep 600").strip()
    project = remote(["login"], slurm={"partition": "gpu,one-node"}, nodes=2, args={"tp_size": 2})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run)
        try:
            wait_for(lambda: running.done() or "because of" in caplog.text, 90)
        finally:
            slurm("scancel", stranger)
        running.result()
    project.assert_matches(project.ledger(), 5)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"slurm": {"partition": "nope"}}, "Slurm refuses the job.*invalid partition"),
        ({"slurm": {"time": "2d"}}, r"never start job \d+ \(PartitionTimeLimit"),
        ({"slurm": {"partition": "one-node"}, "nodes": 2, "args": {"tp_size": 2}}, "never start.*PartitionNodeLimit"),
        not_in_ci({"slurm": {}, "nodes": 3, "args": {"tp_size": 3}}, "never start.*PartitionNodeLimit"),
        not_in_ci({"slurm": {"partition": "less-memory", "memory": "30G"}}, "never start.*MaxMemPerLimit"),
        ({"slurm": {"gpus": 5}}, "Slurm refuses the job.*configuration is not available"),
        ({"slurm": {}, "args": {"tp_sise": 2}}, "no such flag"),
    ],
)
def test_a_job_that_can_never_work_is_refused(remote, slurm, launch, message):
    with pytest.raises(UsageError, match=message):
        remote(["login"], **launch).run()
    assert not slurm.jobs()
