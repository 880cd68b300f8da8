"""Plans for GPUs, held against the real SGLang: its shipped commands, its parser, its ports and its resolver.

SGLang runs in the CPU runtime, and is made to believe in the GPUs.
"""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import msgspec
import pytest
import yaml

from tests.support.project import ROOT, Project, cli, not_in_ci, verdict
from tracemill.errors import FatalError
from tracemill.launch.agent import cpu
from tracemill.launch.agent.environment import Interpreter
from tracemill.launch.plan.answers import ShippedCommand
from tracemill.launch.plan.fit import assess
from tracemill.launch.plan.topology import Site
from tracemill.model import drafter_eagle3
from tracemill.model.families import FAMILIES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("resolver")]

GPUS = {
    "H100": ("NVIDIA H100 80GB HBM3", 81559),
    "H200": ("NVIDIA H200", 143771),
    "B200": ("NVIDIA B200", 183359),
    "RTX": ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887),
}
# The sizes that bear on a launch, from the models' published configs.
KIMI = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "model_type": "kimi_k25",
    "dtype": "bfloat16",
    "vision_config": {"vt_hidden_size": 1152, "vt_num_hidden_layers": 27},
    "text_config": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "dtype": "bfloat16",
        "quantization_config": {"quant_method": "compressed-tensors"},
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 384,
        "vocab_size": 163840,
        "max_position_embeddings": 262144,
    },
}
DEEPSEEK = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "qk_rope_head_dim": 64,
    "sliding_window": 128,
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 512,
    "n_routed_experts": 256,
    "vocab_size": 129280,
    "max_position_embeddings": 1048576,
}
EXAMPLES = {"kimi-k25-ssh": ("kimi-k2.5", KIMI, 595.2), "deepseek-v4-flash": ("deepseek-v4", DEEPSEEK, 159.6)}


@pytest.fixture(scope="module", autouse=True)
def installed():
    try:
        cpu.install()
    except FatalError as error:
        pytest.skip(str(error))


@pytest.fixture
def example(tmp_path, model, nvidia_smi):
    """A shipped example's launch on eight such GPUs of this host, with a stand-in for its model's files."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {cpu.python()} {ROOT}/tests/support/pretend_gpus.py "$@"\n')
    python.chmod(0o755)

    def make(name, gpu, **changes):
        nvidia_smi(8, name=GPUS[gpu][0], mib=GPUS[gpu][1])
        recipe = yaml.safe_load((ROOT / f"examples/{name}.yaml").read_text())
        stand_in, config, gb = EXAMPLES[name]
        folder = tmp_path / recipe["model"]["path"]
        shutil.copytree(model(stand_in), folder, dirs_exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        os.truncate(folder / "model.safetensors", int(gb * 1e9))
        env = {name: cpu.ENVIRONMENT[name] for name in ("PYTHONPATH", "TORCHDYNAMO_DISABLE")}
        here = {"ssh": None, "image": None, "python": str(python), "env": env}
        return Project(tmp_path, folder).set(server=recipe["server"]).set(server={"launch": here | changes})

    yield make
    for weights in tmp_path.glob("*/*/model.safetensors"):
        weights.unlink()


def pool_of(sentences):
    return int(re.search(r"KV pools? of about ([\d,]+) tokens", sentences)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("gpu", "fraction", "least_pool"),
    [("RTX", 0.895, 150_000), not_in_ci("H200", 0.82, 550_000), not_in_ci("B200", 0.78, 900_000)],
)
def test_the_kimi_example_passes_the_resolver(example, gpu, fraction, least_pool):
    project = example("kimi-k25-ssh", gpu)
    in_force, fit = project.head().in_force, verdict(project)
    assert (in_force["tp_size"], in_force["mem_fraction_static"]) == (8, pytest.approx(fraction, abs=0.01))
    assert least_pool < pool_of(fit.notes) < 1.2 * least_pool and not fit.problems and not fit.warnings


@pytest.mark.lengthy
def test_kimi_has_room_for_an_eagle3_drafter_too(example, tmp_path):
    layer = {"hidden_size": 7168, "num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840}
    config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1, **layer}
    config["intermediate_size"] = 12288
    (tmp_path / "drafter").mkdir()
    (tmp_path / "drafter/config.json").write_text(json.dumps(config))
    shapes = drafter_eagle3._shapes(msgspec.convert(config, drafter_eagle3._Settings))
    entries = {
        name: {"dtype": "BF16", "shape": shape, "data_offsets": [0, 3 * 10**9]} for name, shape in shapes.items()
    }
    header = json.dumps(entries).encode()
    (tmp_path / "drafter/model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(tmp_path / "drafter/model.safetensors", 8 + len(header) + 3 * 10**9)
    project = example("kimi-k25-ssh", "RTX", drafter="./drafter")
    in_force, fit = project.head().in_force, verdict(project)
    assert (in_force["speculative_algorithm"], in_force["max_running_requests"]) == ("EAGLE3", 128)
    assert 145_000 < pool_of(fit.notes) < 160_000 and not fit.problems  # of 168,000 without it


@pytest.mark.lengthy
def test_kimi_is_refused_on_eight_h100s(example):
    assert "more GPUs than the 8 visible" in cli("check", example("kimi-k25-ssh", "H100").path, status=1)


@pytest.mark.lengthy
def test_kimi_is_refused_with_the_fraction_that_sglang_would_choose(example):
    project = example("kimi-k25-ssh", "RTX", args={"chunked_prefill_size": 8192})
    assert re.search(r"mem_fraction_static 0.771 .* not one reply of 16,384 tokens fits", verdict(project).problems)


@pytest.mark.lengthy
def test_kimis_pool_is_the_one_that_a_user_has_reported(example):
    fit = verdict(example("kimi-k25-ssh", "RTX", args={"mem_fraction_static": 0.94}))
    assert 170_000 < pool_of(fit.notes) <= 235_000


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("gpu", "servers", "flag", "more_ports"),
    [
        ("H100", 1, "--moe-runner-backend marlin", 0),
        ("H200", 2, "--moe-runner-backend marlin", 0),
        ("B200", 2, "--moe-a2a-backend megamoe", 2),
        ("RTX", 4, "--moe-runner-backend flashinfer_mxfp4", 0),
    ],
)
def test_the_deepseek_example_starts_from_sglangs_command(example, gpu, servers, flag, more_ports):
    project = example("deepseek-v4-flash", gpu)
    output = cli("check", project.path)
    assert [flag in line for line in re.findall("Launch:.*", output)] == [True] * servers
    assert output.count("and the 13 after it") == more_ports
    assert re.search("From SGLang 1.0.1's resolver: .*--kv-cache-dtype fp8_e4m3", output)
    assert pool_of(output) > 100_000 and not verdict(project).warnings


@pytest.mark.lengthy
def test_a_transfer_engine_that_does_not_load_is_refused_before_any_download(example, tmp_path):
    (tmp_path / "site/mooncake").mkdir(parents=True)
    (tmp_path / "site/mooncake/__init__.py").write_text("raise ImportError('libcudart.so.12: no such file')")
    env = {"PYTHONPATH": f"{cpu.ENVIRONMENT['PYTHONPATH']}:{tmp_path}/site"}
    project = example(
        "deepseek-v4-flash", "H200", args={"disaggregation_mode": "decode"}, env=env, replicas=1, cookbook=False
    )
    assert re.search("libcudart.so.12.*libibverbs1.*mooncake-transfer-engine-cuda13", verdict(project).problems)


def in_sglang(question, given=None):
    interpreter = Interpreter(str(cpu.python()), cpu.ENVIRONMENT)
    python, script = interpreter.script("ask_sglang.py")
    command = [python, ROOT / "tests/support/cookbook.py", script, question]
    result = subprocess.run(
        command, input=json.dumps(given), env=interpreter.environment(), capture_output=True, text=True
    )
    assert not result.returncode, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_sglang_knows_every_familys_parsers():
    parsers = [("--reasoning-parser", family.reasoning_parser) for family in FAMILIES]
    parsers += [("--tool-call-parser", family.tool_parser) for family in FAMILIES]
    lines = [["--model-path", "m", *pair] for pair in parsers if pair[1]]
    assert [
        line[-1] in answer["values"].values()
        for line, answer in zip(lines, in_sglang("parsed", lines)["answers"], strict=True)
    ] == [True] * len(lines)


def test_every_shipped_command_is_planned_with_its_flags_and_with_ports_of_its_own(sized, nvidia_smi):
    """The models' configs aren't at hand, so the resolver and the fit play no part here."""
    nvidia_smi(16)
    topology, ((process,), *_) = sized(1, {"max_position_embeddings": 2**20}, replicas="auto", port=30000).launch_plan()
    generic = msgspec.structs.replace(topology.model, family="generic")
    topology = replace(topology, model=generic)
    cookbook = in_sglang("commands")
    assert len(cookbook["found"]) == cookbook["shipped"] == 974

    plans, lines = [], []
    for *_, fields in cookbook["found"]:
        shipped = msgspec.convert(fields, ShippedCommand)
        servers = topology.plan_servers([Site(process.survey, process.runtime, [shipped])])[:2]
        assert not [problem for (each,) in servers for problem in assess(topology.demand, each).problems]
        ports = [topology.fixed_ports(server, replica) for replica, server in enumerate(servers)]
        lines.append(shipped.argv)
        lines += [topology.argv(s, s[0], own, {"model_path": "m"})[3:] for s, own in zip(servers, ports, strict=True)]
        plans.append((servers[0][0], [set(own.values()) for own in ports]))
    parsed = in_sglang("parsed", lines)
    options, answers = parsed["options"], iter(parsed["answers"])
    assert all(word in options for line in lines[1::3] for word in line if word.startswith("--"))

    ours = {
        "model_path",
        "served_model_name",
        "host",
        "watchdog_timeout",
        "revision",
        "tokenizer_path",
        "chat_template",
    }
    for planned, reserved in plans:
        theirs, first, second = next(answers), next(answers), next(answers)
        command = planned.command
        named = {options.get(f"--{name.replace('_', '-')}") for each in command.withheld.values() for name in each}
        lost = {name for name, value in theirs["values"].items() if first["values"].get(name) != value}
        assert lost <= named | ours, command.shipped.url
        assert len(planned.gpus) == command.shipped.gpus
        assert set(first["ports"]) <= reserved[0] and set(second["ports"]) <= reserved[1]
        assert reserved[0].isdisjoint(reserved[1])
        unasked = "speculative|dtype|quantization$|override_args|fp32_lm_head|trust_remote|_port$|^host$"
        assert not [name for name in first["values"] if re.search(unasked, name)]
