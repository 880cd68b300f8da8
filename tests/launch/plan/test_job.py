"""What a launch asks of Slurm."""

import pytest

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
