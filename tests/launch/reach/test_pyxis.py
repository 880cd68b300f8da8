"""The step that Pyxis would put in a container, under a real Slurm. An `srun` that drops Pyxis's options stands in."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.project import questions, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hosts")]

SRUN = """#!/bin/sh
[ "$1" = --help ] && exec echo --container-image=IMAGE
for word; do
  shift
  case "$word" in --container-*|--no-container-*) ;; *) set -- "$@" "$word";; esac
done
exec /usr/bin/srun "$@"
"""


def test_the_server_is_a_step_of_the_job_and_is_started_again_if_that_is_cancelled(remote, hosts, slurm, tmp_path):
    (srun := tmp_path / "srun").write_text(SRUN)
    srun.chmod(0o755)
    hosts.give_program(srun)
    (image := tmp_path / "sglang.sqsh").touch()
    project = remote(["login"], {"delay": 0.5}, slurm={"cpus": 2}, image=str(image), python=sys.executable)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.prompts(questions(24)).set(generate={"concurrency": 2}).run)
        wait_for(lambda: running.done() or project.ledger(), 180)
        assert not running.done(), running.result()
        steps = dict(line.split() for line in slurm("squeue", "--steps", "-h", "-o%i %j").splitlines())
        (step,) = (step for step, name in steps.items() if name.startswith("tracemill-"))
        slurm("scancel", "--signal=KILL", step)
        running.result()
    project.assert_matches(project.ledger(), 24)
    assert len(project.starts()) == 2 and not slurm.jobs()
    hosts.assert_nothing_is_left()
