"""What a job asks of a node. The reasons are spelled as Slurm 22.05 spells them."""

import pytest

from tracemill.launch.agent.allocation import never_starts, partition_allows, share_options, should_shrink

NODES = """\
gpu*|128|1024000|gpu:h100:8(S:0-1)
gpu*|96|2048000|gpu:8,shard:64
gpu*|8|64000|gpu:2080ti:1
gpu*|4|8000|(null)
mixed|64|512000|gpu:a100:2(S:0),gpu:v100:2(S:1)
uncounted|32|1|gpu:2"""
CPUS, MEMORY = "--cpus-per-task=24", "--mem=256000M"


@pytest.mark.parametrize(
    ("options", "env", "ours"),
    [
        (["--ntasks-per-node=1", "--mem-bind=local"], {"SBATCH_MEM_BIND": "local"}, [CPUS, MEMORY]),
        (["--partition=mixed"], {"SBATCH_PARTITION": "gpu"}, ["--cpus-per-task=32", MEMORY]),
        (["--partition=gpu,mixed"], {}, [CPUS, MEMORY]),
        ([], {"SBATCH_PARTITION": "uncounted"}, ["--cpus-per-task=32"]),
        (["--partition=unknown"], {}, []),
        (["--cpus-per-task=2"], {}, [MEMORY]),
        (["--cpus-per-gpu=2"], {}, [MEMORY]),
        (["--exclusive"], {}, [MEMORY]),
        (["--ntasks-per-node=16"], {}, [MEMORY]),
        (["--mem=0"], {}, [CPUS]),
        (["--mem-per-gpu=10G"], {}, [CPUS]),
        ([], {"SBATCH_CPUS_PER_GPU": "2", "SBATCH_MEM_PER_NODE": "10G"}, []),
    ],
)
def test_two_gpus_bring_their_share_of_the_smallest_node_unless_the_user_asks(options, env, ours):
    assert share_options(NODES, 2, 1, options, env) == ours


@pytest.mark.parametrize(
    ("reason", "hopeless", "least_share"),
    [
        ("QOSMaxCpuPerJobLimit", True, 0),
        ("QOSMaxMemoryPerJob", True, 0),
        ("QOSMaxCpuPerNode", True, 0),
        ("AssocMaxMemPerNode", True, 0),
        ("MaxMemPerLimit", True, 0),
        ("QOSMaxWallDurationPerJobLimit", True, 1),
        ("AssocMaxGRESPerJob", True, 1),
        ("QOSMinGRES", True, 1),
        ("QOSMinCpuNotSatisfied", True, 1),
        ("InvalidQOS", True, 1),
        ("QOSNotAllowed", True, 1),
        ("AccountNotAllowed", True, 1),
        ("QOSMaxCpuPerUserLimit", False, 0.25),
        ("AssocGrpMemLimit", False, 0.25),
        ("QOSMaxJobsPerUserLimit", False, 1),
        ("QOSMaxNodePerUserLimit", False, 1),
        ("AssocMaxJobsLimit", False, 1),
        ("Resources", False, 1),
        ("ReqNodeNotAvail, UnavailableNodes:BigMem[1-2]", False, 1),
    ],
)
def test_what_follows_from_a_pending_jobs_reason(reason, hopeless, least_share):
    assert never_starts(reason) == hopeless
    assert next(share for share in (1, 0.5, 0.25, 0) if not should_shrink(share, reason, hopeless)) == least_share


@pytest.mark.parametrize(("sizes", "allowed"), [("1", [1]), ("2-3", [2, 3]), ("1-infinite", [1, 2, 3, 4])])
def test_the_sizes_that_a_partition_of_four_nodes_can_run_once_they_are_up(sizes, allowed):
    assert [nodes for nodes in range(1, 7) if partition_allows(nodes, sizes, total=4)] == allowed
