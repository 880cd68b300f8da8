"""A model is held against the GPUs or the memory that it would take, and the CPU server is sized for both."""

import os

import pytest

import tests.support.hub
from tests.support.hub import Hub
from tests.support.project import Project, cli, verdict
from tracemill.errors import FatalError, UsageError
from tracemill.launch.agent import machine
from tracemill.launch.agent.folder import ServerFolder


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Call it with a machine's memory, its processor, and files below /."""

    def become(gb, features="avx2", cores=8, allowed=None, files=None):
        threads = (f"physical id : 0\ncore id : {n % cores}\nflags : {features}\n\n" for n in range(2 * cores))
        usual = {"proc/cpuinfo": "".join(threads), "proc/meminfo": f"MemTotal:   {int(gb * 1e9 / 1024)} kB\n"}
        for name, text in (usual | (files or {})).items():
            (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "root" / name).write_text(text)
        monkeypatch.setattr(machine, "ROOT", tmp_path / "root")
        monkeypatch.setattr("tracemill.launch.agent.cpu.require_supported", lambda: None)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed or 2 * cores), raising=False)

    return become


@pytest.mark.parametrize(
    ("gb", "config", "args", "advice"),
    [
        (90, {}, {"tp": 1}, "Set tp_size: 2 "),
        (140, {}, {"tp": 1}, "Set tp_size: 4 "),  # two would hold the weights, and little cache
        (500, {}, {"tp": 4}, "Set tp_size: 8 "),
        (280, {}, {"dp_size": 4}, "needs tp_size: 8, and so more GPUs than the 8"),
        (700, {}, {}, "needs tp_size: 16, and so more GPUs than the 8"),
        (400, {"num_attention_heads": 28}, {}, "No tp_size that divides its attention heads"),
        (60, {}, {"dtype": "float32", "tp": 1}, "take about 120.0 GB"),
        (60, {}, {"mem_fraction_static": 0.5, "tp": 1}, "allows 42.5 GB"),
        (60, {}, {"mem_fraction_static": 0.5, "tp": 1}, "Raise mem_fraction_static"),
        (73.5, {}, {"tp": 1}, "not one reply of 16,384 tokens fits. Set tp_size: 2 in server.launch.args. Or lower"),
        (1, {}, {"max_total_tokens": 9000}, "not one reply of 16,384 tokens fits. Raise max_total_tokens"),
        (140, {"quantization_config": {"quant_method": "fp8"}}, {"quantization": "fp8", "tp": 1}, "about 140.0 GB"),
        (1, {}, {"tp": 4, "pp": 2, "dp": 2}, "need 16 GPUs, and 8 are visible"),
        (1, {}, {"tp": 4, "attn_dp_size": 3}, "would refuse to start: attn_dp_size must divide tp_size"),
    ],
)
def test_a_launch_that_cannot_hold_a_reply_is_refused_with_what_would(sized, nvidia_smi, gb, config, args, advice):
    nvidia_smi(8)
    assert advice in verdict(sized(gb, config, args=args)).problems


@pytest.mark.parametrize(
    ("gb", "config", "args"),
    [
        (100, {}, {"quantization": "fp8"}),
        (100, {}, {"cpu_offload_gb": 50}),
        (100, {"torch_dtype": "float32"}, {}),
        (100, {}, {"tp_size": 2, "nnodes": 2}),
        (100, {}, {"pp_size": 2, "nnodes": 2}),
    ],
)
def test_flags_that_shrink_or_spread_the_weights_count(sized, nvidia_smi, gb, config, args):
    nvidia_smi(1)
    fit = verdict(sized(gb, config, args=args))
    assert "on each GPU, of 85.5 GB" in fit.notes and not fit.problems and not fit.warnings


def test_the_pool_is_told_in_tokens_and_in_replies_of_the_recipes_length(sized, nvidia_smi):
    nvidia_smi(1)
    project = sized(16, args={"max_running_requests": 64})
    # (85.52 GB - 0.54 GB) * 0.8 - 16 GB, at 36 layers of 4 heads of 256 numbers of 2 bytes
    assert "a KV pool of about 705,000 tokens, for 43 replies of 16,384 tokens at once." in verdict(project).notes
    notes = verdict(project.set(sampling={"max_new_tokens": 1000})).notes
    assert "for 705 replies of 1,000 tokens at once. max_running_requests lets 64 run." in notes


@pytest.mark.parametrize(
    ("gb", "launch", "warning"),
    [
        (70, {}, "for 3 replies of 16,384 tokens at once. So few"),
        (140, {"args": {"offload_group_size": 4}}, "leaves out what offload_group_size keeps off the GPUs"),
        (140, {"env": {"TRACEMILL_SKIP_MEMORY_CHECK": "1"}}, "140.0 GB on each GPU, of 85.5 GB"),
    ],
)
def test_a_doubtful_fit_is_only_a_warning(sized, nvidia_smi, gb, launch, warning):
    nvidia_smi(1)
    fit = verdict(sized(gb, **launch))
    assert warning in fit.warnings and not fit.problems


def test_replicas_that_leave_no_room_for_a_larger_size_are_named(sized, nvidia_smi):
    nvidia_smi(8)
    assert "Set tp_size: 4 in server.launch.args, and run fewer servers" in verdict(sized(160, replicas=4)).problems


def test_a_second_copy_of_the_weights_is_not_counted(sized, nvidia_smi, tmp_path):
    nvidia_smi(1)
    project = sized(48)
    os.link(tmp_path / "model/model.safetensors", tmp_path / "model/consolidated.safetensors")
    (tmp_path / "model/model.safetensors.index.json").write_text('{"weight_map": {"a": "model.safetensors"}}')
    assert "take about 48.0 GB" in verdict(project).notes


def test_idle_gpus_are_pointed_out_unless_the_recipe_has_chosen_its_own(sized, nvidia_smi):
    nvidia_smi(8)
    warning = verdict(sized(16, args={"tp": 2})).warnings
    assert "takes 2 of the 8 visible GPUs" in warning and "replicas: auto, 4 servers would take 8" in warning
    assert not verdict(sized(16, args={"tp": 2, "dp": 4})).warnings
    assert not verdict(sized(16, env={"CUDA_VISIBLE_DEVICES": "3"})).warnings


def test_what_this_host_cannot_see_is_not_checked(sized, nvidia_smi):
    fit = verdict(sized(595, device="gpu"))
    assert "not checked, because this host has no nvidia-smi" in fit.notes and not fit.problems and not fit.warnings
    nvidia_smi(1, mib="N/A")
    assert "not checked, because their memory is not known" in verdict(sized(595)).notes
    assert not ServerFolder.launched()


def test_a_size_that_is_no_number_is_refused(sized, nvidia_smi):
    nvidia_smi(1)
    with pytest.raises(UsageError, match="tp_size is 'all'"):
        verdict(sized(1, args={"tp": "all"}))


def test_a_model_that_does_not_fit_is_not_downloaded(tmp_path, model, nvidia_smi, monkeypatch):
    nvidia_smi(8)
    hub, tree = Hub(), tests.support.hub.tree
    hub.push("org/model", {path.name: path.read_bytes() for path in model("qwen3").iterdir()})
    monkeypatch.setattr(tests.support.hub, "tree", lambda files: [e | {"size": 280 * 10**9} for e in tree(files)])
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    project = Project(tmp_path, "org/model")
    assert "Set tp_size: 8" in cli("run", project.launch(args={"tp": 2}).path, status=1, env=env)
    assert "model.safetensors" not in hub.downloads and not project.starts()


def test_the_cpu_is_chosen_with_a_reason(sized, nvidia_smi, host):
    host(24)
    assert "on the CPU, because server.launch.device is cpu" in verdict(sized(1, device="cpu")).notes
    assert "on the CPU, because this host has no nvidia-smi" in verdict(sized(1, python=None)).notes
    with pytest.raises(FatalError, match=r"about 14\d\.\d GB .* allows 24.0 GB.* no nvidia-smi.*server\.urls"):
        sized(140, python=None).run()


@pytest.mark.parametrize(
    ("gb", "features", "stored", "dtype", "context", "reason"),
    [
        (24, "avx2 avx512_bf16", "bfloat16", "bfloat16", 16384, "has instructions for it"),
        (24, "avx2 amx_bf16", "float16", "float32", 8192, "would round weights that are stored in float16"),
        (24, "avx2", "bfloat16", "float32", 8192, "has no bfloat16 instructions"),
        (25.3, "avx2", "bfloat16", "float32", 8192, "has no bfloat16 instructions"),
        (22, "avx2", "bfloat16", "float32", 4096, "has no bfloat16 instructions"),
        (16, "avx2", "bfloat16", "bfloat16", 16384, "float32 would take 15.9 GB"),
        (10, "avx2", "bfloat16", "bfloat16", 4096, "float32 would take 15.9 GB"),
    ],
)
def test_a_3b_model_gets_what_suits_the_machine(sized, host, gb, features, stored, dtype, context, reason):
    host(gb, features)
    project = sized(6.15, {"torch_dtype": stored}, device="cpu")
    flags, fit = project.head().flags, verdict(project)
    assert (flags["dtype"], flags["context_length"]) == (dtype, context) and flags["max_total_tokens"] >= context
    assert reason in fit.notes and "Threads: 8," in fit.notes and not fit.problems
    assert ("slower than float32" in fit.warnings) == (gb <= 16) and ("may be killed" in fit.warnings) == (gb == 10)


def test_a_small_model_is_served_alike_on_every_machine(sized, host):
    project, identities = sized(0.27, device="cpu"), set()
    for gb, features in ((6, "avx2"), (512, "avx2 amx_bf16")):
        host(gb, features)
        assert "float32, because the model is small. Threads: 1," in verdict(project).notes
        identities.add(project.head().identity)
    assert len(identities) == 1


def test_the_recipe_overrules_the_choice(sized, host):
    host(32, "avx2 avx512_bf16")
    project = sized(
        6.15, device="cpu", args={"dtype": "float32", "context_length": 40000}, env={"OMP_NUM_THREADS": "3"}
    )
    flags = project.head().flags
    assert (flags["dtype"], flags["context_length"], flags["max_total_tokens"]) == ("float32", 40000, 40000)
    assert "Threads: 3," in verdict(project).notes
    host(12, "avx2 avx512_bf16")
    assert "It fits in bfloat16" in verdict(project).problems


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pods/ours\n",
            "sys/fs/cgroup/pods/memory.max": "16000000000\n",
            "sys/fs/cgroup/pods/ours/memory.max": "max\n",
            "sys/fs/cgroup/pods/cpu.max": "max 100000\n",
            "sys/fs/cgroup/pods/ours/cpu.max": "350000 100000\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/ours\n2:cpu,cpuacct:/docker/ours\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "16000000000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limits_count(sized, host, files):
    host(512, cores=64, files=files)
    project = sized(6.15, device="cpu")
    assert "Threads: 3," in verdict(project).notes and "of 16.0 GB" in verdict(project).notes
    host(512, cores=64, allowed=2, files=files)
    assert "Threads: 2," in verdict(project).notes


def test_check_says_that_the_weights_will_not_fit(sized, nvidia_smi):
    nvidia_smi(8)
    output = cli("check", sized(200, args={"tp": 2}).path, status=1)
    assert "A launch on this host would be refused" in output and "Set tp_size: 8" in output
