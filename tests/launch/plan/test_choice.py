"""The flags that a recipe leaves open are chosen from SGLang's cookbook, or from the model's size."""

import json
import os
import sys
import time

import pytest

from tests.support.project import ROOT, cli, verdict
from tracemill.errors import FatalError
from tracemill.launch.agent import control, processes
from tracemill.launch.agent.folder import ServerFolder
from tracemill.launch.plan.process import Origin

FAST = "--tp 4 --ep 4 --moe-runner-backend fast --mem-fraction-static 0.9"
USUAL = {"dtype": "bfloat16", "quantization": None, "kv_cache_dtype": "auto"}


@pytest.fixture
def cookbook(tmp_path, nvidia_smi):
    """Call it with each command's flags and other fields. The host has eight GPUs."""
    nvidia_smi(8)

    def ship(*commands):
        usual = {"hw": "scripted", "mode": "high-throughput", "verified": "verified", "gpus": 4, "env": {}, "url": "u"}
        entries = [
            usual | fields | {"command": f"sglang serve --model-path org/model --host 0.0.0.0 --port 30000 {flags}"}
            for flags, fields in commands
        ]
        (tmp_path / "_commands").mkdir(exist_ok=True)
        (tmp_path / "_commands/org--Model.json").write_text(json.dumps(entries))

    return ship


def test_the_verified_command_for_throughput_is_taken_with_the_recipes_flags_over_it(cookbook, sized):
    cookbook(
        ("--tp 4 --moe-runner-backend quick", {"mode": "low-latency"}),
        ("--tp 4 --moe-runner-backend untried", {"verified": "unverified"}),
        ("--tp 4 --moe-runner-backend elsewhere", {"hw": "other"}),
        ("--tp 16 --moe-runner-backend large", {"gpus": 16}),
        (f"{FAST} --attention-backend theirs", {"env": {"SGLANG_FUSE": "1", "SGLANG_SPLIT": "1"}}),
    )
    project = sized(100, args={"mem_fraction_static": 0.85, "attention_backend": None}, env={"SGLANG_SPLIT": "0"})
    output = cli("check", project.path)
    assert "From the recipe: --mem-fraction-static 0.85\n" in output
    assert "command: SGLANG_FUSE=1 --tp-size 4 --ep-size 4 --moe-runner-backend fast\n" in output
    assert "From tracemill: --reasoning-parser qwen3" in output
    assert "replicas: auto, 2 servers would take 8" in output
    project.run()
    (start,) = project.starts()
    assert "--moe-runner-backend fast" in " ".join(start["argv"]) and "SGLANG_FUSE" in start["env"]
    assert "theirs" not in start["argv"] and "0.0.0.0" not in start["argv"]
    assert project.head().env["SGLANG_SPLIT"] == "0"


@pytest.mark.parametrize(
    ("launch", "sizes", "servers"),
    [({"args": {"tp": 8}}, (8, 8), 1), ({"replicas": "auto"}, ("4", "4"), 2), ({"replicas": 4}, (None, None), 4)],
)
def test_a_command_follows_the_recipes_sizes(cookbook, sized, launch, sizes, servers):
    cookbook((FAST, {}))
    _, planned = sized(20, **launch).launch_plan()
    flags = planned[0][0].flags
    assert (flags.get("tp_size"), flags.get("ep_size")) == sizes and len(planned) == servers


def test_what_changes_the_output_or_speculates_is_only_named(cookbook, sized):
    unasked = "--kv-cache-dtype fp8_e4m3 --speculative-algorithm EAGLE --grpc-port 9 --trust-remote-code"
    unasked += " --context-length 16384 --max-total-tokens 20000 --max-mamba-cache-size 96 --hicache-size 200"
    cookbook((f"{FAST} {unasked}", {"env": {"SGLANG_MAMBA_SSM_DTYPE": "bfloat16"}}))
    project = sized(100)
    output = cli("check", project.path)
    assert "they would change the output: SGLANG_MAMBA_SSM_DTYPE=bfloat16 --kv-cache-dtype fp8_e4m3\n" in output
    assert "they would speculate: --speculative-algorithm EAGLE\n" in output
    assert "cut long prompts or replies: --context-length 16384 --max-total-tokens 20000\n" in output
    (line,) = (line for line in output.splitlines() if line.startswith("Launch:"))
    assert "fast" in line and not [word for word in unasked.split() if word in line.split()]
    assert "SGLANG_MAMBA_SSM_DTYPE" not in project.head().env


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--tp 4 --attention-backend for_fp8", "would set kv_cache_dtype to fp8_e4m3, which changes the output"),
        ("--tp 4 --attn-dp-size 3", "would refuse to start: attn_dp_size must divide tp_size"),
        ("--tp 4 --mem-fraction-static 0.1 --quantization fp8", "not one reply of 16,384 tokens fits"),
    ],
)
def test_a_command_that_would_not_do_gives_way_to_the_next(cookbook, sized, flags, why):
    cookbook((flags, {}), (FAST, {"mode": "balanced"}))
    project = sized(100)
    assert project.head().flags["moe_runner_backend"] == "fast"
    warnings = verdict(project).warnings
    assert "verified high-throughput command is passed over" in warnings and why in warnings


def test_our_estimate_does_not_refuse_what_sglang_has_verified(cookbook, sized):
    cookbook((FAST, {}))
    fit = verdict(sized(300))
    assert "SGLang has verified these flags" in fit.warnings and not fit.problems
    assert sized(300, args={"mem_fraction_static": 0.88}).head().flags["tp_size"] == 8


def test_a_data_set_from_before_the_cookbook_keeps_its_kernels_and_its_keys(cookbook, sized, serve):
    cookbook((FAST, {}))
    project = sized(1, cookbook=False)
    project.run()
    assert "--moe-runner-backend" not in project.starts()[0]["argv"]
    assert project.set(server={"launch": {"cookbook": None}}).head().command
    project.storage.delete(project.storage.list("work/makers"))  # which the last release didn't write
    assert not project.head().command
    assert project.launch(cookbook=True).head().command
    project.run()
    assert len(project.starts()) == 1 and len(project.rows()) == 5


def test_a_data_set_from_before_the_choice_of_sizes_stays_on_one_gpu(sized, nvidia_smi):
    nvidia_smi(8)
    project = sized(60)
    assert project.head().flags["tp_size"] == 2
    project.launch(args={"tp_size": 1}).run()
    project.storage.delete(project.storage.list("work/makers"))
    assert "tp_size" not in project.set(server={"launch": {"args": None}}).head().flags


def test_prefill_and_decode_start_from_the_same_command_or_from_none(cookbook, sized):
    cookbook(("--tp 8 --moe-runner-backend wide", {"gpus": 8}), (FAST, {"mode": "balanced"}))
    project = sized(20, prefill={}, decode={"args": {"tp_size": 4}})
    _, ((_, *sides),) = project.launch_plan()
    assert [side.flags["moe_runner_backend"] for side in sides] == ["fast", "fast"]
    _, ((_, *sides),) = project.launch(prefill={"replicas": 2}, decode={"args": {"tp_size": 4}}).launch_plan()
    assert [side.command for side in sides] == [None] * 3


def test_gpus_that_the_recipe_skips_are_not_counted(sized, nvidia_smi):
    nvidia_smi(8)
    head = sized(200, args={"base_gpu_id": 1, "gpu_id_step": 2}).head()
    assert [gpu.index for gpu in head.gpus] == list("1357")


def test_a_data_set_keeps_its_type_of_kv_cache_where_sglang_would_choose_another(sized, nvidia_smi, serve):
    nvidia_smi(1)
    project = sized(1)
    project.attach(serve(project.folder / "model", flags=USUAL)).run()
    assert "kv_cache_dtype" not in project.launch().head().flags
    head = project.launch(args={"attention_backend": "for_fp8"}).head()
    assert (head.flags["kv_cache_dtype"], head.origins["kv_cache_dtype"]) == ("bfloat16", Origin.DATA_SET)


@pytest.mark.parametrize(
    ("gb", "launch", "tp_size", "fraction"),
    [
        (16, {}, None, None),
        (64, {}, 2, None),
        (140, {}, 4, None),
        (120, {"replicas": 4}, 2, 0.874),
        (540, {}, 8, 0.874),  # which SGLang's own fraction would not hold
        (540, {"args": {"mem_fraction_static": 0.94}}, 8, 0.94),
    ],
)
def test_without_a_command_the_sizes_follow_from_the_weights(sized, nvidia_smi, gb, launch, tp_size, fraction):
    nvidia_smi(8)
    project = sized(gb, **launch)
    flags = project.head().flags
    assert (flags.get("tp_size"), flags.get("mem_fraction_static")) == (tp_size, fraction)
    assert not verdict(project).problems


def test_more_gpus_are_taken_until_a_reply_fits(sized, nvidia_smi):
    nvidia_smi(8)
    project = sized(40, {"max_position_embeddings": 2**20}).set(sampling={"max_new_tokens": 500_000})
    assert project.head().flags["tp_size"] == 2


def test_a_speculating_server_gets_the_slots_that_the_recipe_will_use(sized, nvidia_smi):
    nvidia_smi(1)
    project = sized(1, args={"speculative_algorithm": "NGRAM"})
    assert project.head().flags["max_running_requests"] == 128
    assert project.set(generate={"concurrency": 200}).head().flags["max_running_requests"] == 200


def test_a_prompt_may_wait_long_for_a_decode_slot(sized, nvidia_smi):
    nvidia_smi(8)
    _, ((_, prefill, decode),) = sized(140, prefill={}, decode={}).launch_plan()
    assert [[gpu.index for gpu in side.gpus] for side in (prefill, decode)] == [list("0123"), list("4567")]
    assert prefill.env["SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT"] == "86400"


def test_sglang_is_asked_again_only_after_it_or_its_variables_have_changed(sized, nvidia_smi, caplog, monkeypatch):
    nvidia_smi(1)
    project = sized(1)
    copy = project.folder / "site/sglang"
    copy.mkdir(parents=True)
    (copy / "__init__.py").write_text(f"__version__ = '1'; __path__ = ['{ROOT}/tests/support/fake_sglang/sglang']")
    project.launch(env={"PYTHONPATH": str(copy.parent)})
    caplog.set_level("INFO", "tracemill")
    versions = [project.head().resolution.version, project.head().resolution.version]
    (copy / "__init__.py").write_text((copy / "__init__.py").read_text().replace("'1'", "'22'"))
    assert [*versions, project.head().resolution.version] == ["1", "1", "22"]
    assert caplog.text.count("own resolver") == 2
    monkeypatch.setenv("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "1")
    assert project.head() and caplog.text.count("own resolver") == 3


@pytest.mark.parametrize("kind", ["RuntimeError", "OSError"])
def test_later_tasks_plan_the_server_that_a_passing_failure_has_led_to(cookbook, sized, own_home, kind):
    def an_hour_later():
        for path in own_home.glob("servers/.answers/*"):
            os.utime(path, (time.time() - 3600,) * 2)
        return project.head()

    cookbook((FAST, {}))
    project = sized(100)
    (trouble := project.folder / "resolver-trouble").write_text(f"{kind} moe_runner_backend")
    first = project.head()
    trouble.unlink()
    assert not first.command and project.head().identity == first.identity
    control.claim(first.identity, "a data set", None)
    assert an_hour_later().identity == first.identity
    control.release_claims(first.identity, ["a data set"])
    assert an_hour_later().command


def test_tasks_that_ask_at_once_go_by_the_answer_that_came_first(cookbook, sized, monkeypatch):
    def run_while_another_task_plans(command, *arguments, **options):
        result = run(command, *arguments, **options)
        if "fast" in command:
            monkeypatch.setattr(processes, "run", run)
            (project.folder / "resolver-trouble").write_text("RuntimeError moe_runner_backend")
            others.append(project.head().identity)
        return result

    cookbook((FAST, {}))
    project, run, others = sized(100), processes.run, []
    monkeypatch.setattr(processes, "run", run_while_another_task_plans)
    assert [project.head().identity] == others


def test_a_passing_failure_that_refuses_a_launch_is_not_held_against_the_next(sized, nvidia_smi):
    nvidia_smi(1)
    project = sized(1)
    (trouble := project.folder / "resolver-trouble").write_text("RuntimeError model_path")
    assert "the device is busy" in verdict(project).problems
    trouble.unlink()
    assert not verdict(project).problems


def test_a_driver_that_was_mended_is_seen_at_once(sized, nvidia_smi, monkeypatch):
    nvidia_smi(1)
    project = sized(1)
    monkeypatch.setenv("DEVICES", "0")
    with pytest.raises(FatalError, match="sees no GPU"):
        project.head()
    monkeypatch.delenv("DEVICES")
    assert project.head().gpus


def test_a_host_with_amds_gpus_runs_on_them(sized, nvidia_smi, tmp_path):
    (tmp_path / "bin/amd-smi").touch(0o755)
    project = sized(400, env={"DEVICES": "4", "HIP_VISIBLE_DEVICES": "4,5,6,7"})
    head = project.head()
    assert [gpu.index for gpu in head.gpus] == list("4567") and "of 206.1 GB" in verdict(project).notes
    with pytest.raises(FatalError, match=r"No SGLang was found.*AMD's driver.*device: cpu"):
        project.set(server={"launch": {"python": None}}).run()


def test_an_installed_sglang_that_sees_other_devices_is_used(sized, nvidia_smi, monkeypatch):
    monkeypatch.setattr("tracemill.launch.agent.survey.installed_sglang", lambda: sys.executable)
    assert sized(1, python=None).head().runtime.on_cpu
    assert len(sized(1, python=None, env={"DEVICES": "2"}).head().visible_gpus) == 2


@pytest.mark.parametrize("python", [sys.executable, None])
def test_a_broken_driver_is_an_error_and_no_cpu_run(sized, nvidia_smi, python):
    nvidia_smi("echo Driver/library version mismatch; exit 18")
    project = sized(1, python=python)
    with pytest.raises(FatalError, match=r"nvidia-smi failed \(Driver/library version mismatch\).*device: cpu"):
        project.run()
    assert not ServerFolder.launched()
    assert project.launch(device="cpu").head().runtime.on_cpu


def test_gpus_that_sglang_does_not_see_are_an_error(sized, nvidia_smi):
    nvidia_smi(2)
    with pytest.raises(FatalError, match=r"sees no GPU, though the host seems to have one: nvidia-smi lists 2"):
        sized(1, env={"DEVICES": "0"}).run()


def test_check_fails_on_a_python_that_does_not_exist_and_still_shows_the_rest(sized, nvidia_smi):
    output = cli("check", sized(1, python="/opt/none/python").path, status=1)
    assert "/opt/none/python is not a program here" in output and "Launch:" in output and "Work left" in output
