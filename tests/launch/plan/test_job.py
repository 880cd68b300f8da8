"""What a launch asks of Slurm, and what is known of it on the login node."""

import pytest

from tests.support.project import cli
from tracemill.errors import FatalError
from tracemill.launch.plan.slurm import gpus_per_node
from tracemill.recipe.launch import Launch


@pytest.mark.parametrize(
    ("job", "gpus"),
    [
        ({}, 0),
        ({"gpus": 4}, 4),
        ({"gpus": 4, "args": {"gres": "gpu:h100:8"}}, 8),
        ({"args": {"gres": "gpu:2"}}, 2),
        ({"args": {"gres": "gpu:a100"}}, 1),
        ({"args": {"gres": "gpu"}}, 1),
        ({"args": {"gres": "scratch:100,gpu:2080:4"}}, 4),
        ({"args": {"gres": "gpumem:40"}}, 0),
        ({"args": {"gpus-per-node": "h100:8"}}, 8),
        ({"args": {"gpus_per_task": 4}}, 4),
        ({"args": {"gpus": 16}}, 8),
    ],
)
def test_gpus_are_counted_however_the_job_asks_for_them(job, gpus):
    assert gpus_per_node(Launch(slurm=job, nodes=2)) == gpus


def test_the_login_nodes_memory_refuses_no_job(sized, nvidia_smi):
    project = sized(4000, device="cpu")
    assert "GB of memory" in cli("check", project.path, status=1)
    assert "Job:" in cli("check", project.launch(device="cpu", slurm={}).path)
    with pytest.raises(FatalError, match="There is no sbatch"):
        project.run()


def test_a_login_node_that_cannot_run_the_image_goes_on_to_submit(sized, nvidia_smi, caplog):
    caplog.set_level("INFO", "tracemill")
    with pytest.raises(FatalError, match="There is no sbatch"):
        sized(1, image="sglang", slurm={}).run()
    assert "The login node can't run the image" in caplog.text
