"""Logs that SGLang 1.0.1 wrote on a CPU, with paths and arguments shortened. The GPU lines follow its source."""

import os
import time

import pytest

from tests.support.project import ROOT
from tracemill.launch.agent.diagnosis import explain, stage

KILLED = "SGLang died of signal 9."
NCCL = "[2026-01-01 00:00:00 TP0] sglang is using nccl==2.28.3\n"


def real(name, until=None):
    text = (ROOT / f"tests/data/captures/1.0.1/logs/{name}.log").read_text()
    return text[: text.index("\n", text.index(until)) + 1] if until else text


@pytest.fixture
def log(tmp_path):
    def write(*parts, silent=0):
        (path := tmp_path / "server.log").write_text("".join(parts))
        os.utime(path, (time.time() - silent,) * 2)
        return path

    return write


def verdict(headline, path):
    return explain(headline, path).partition("\nThe end of ")[0]


def failure(rank, error):
    return (
        f"[2026-01-01 00:00:00 TP{rank}] Scheduler hit an exception: Traceback (most recent call last):\n"
        f'  File "scheduler.py", line 1, in run\n    step()\n{error}\n\n'
    )


def test_weights_that_leave_no_kv_cache_are_not_blamed_on_a_package_or_on_the_hosts_memory(log):
    cause, error = verdict(KILLED, log(real("no-kv-cache"))).splitlines()
    assert "no memory for the KV cache. Raise mem_fraction_static or tp_size" in cause
    assert error.startswith("SGLang's error: ValueError: Loaded weights leave no GPU memory") and "above 0.015" in error


@pytest.mark.parametrize(
    ("headline", "name", "until"),
    [
        ("SGLang exited with status 1.", "killed-loading", None),
        (KILLED, "killed-serving", None),
        ("SGLang exited with status 137.", "killed-serving", "fired up"),
        (KILLED, "killed-serving", "Load weight begin"),
    ],
)
def test_a_process_that_was_killed_from_outside(log, headline, name, until):
    assert "lack of the host's memory" in verdict(headline, log(real(name, until)))


def test_an_unknown_error_is_quoted_from_the_rank_that_failed_first_and_gets_no_guess(log):
    others = failure(0, "RuntimeError: Connection closed by peer") * 7
    path = log(real("killed-serving", "fired up"), failure(3, "torch._dynamo.exc.Unsupported: no kernel"), others)
    assert verdict(KILLED, path) == f"{KILLED}\nSGLang's error: torch._dynamo.exc.Unsupported: no kernel"


def test_an_error_that_the_server_survived_and_an_earlier_start_are_not_the_cause(log):
    hung = "SGLang made no progress for 600 s (server.hang_timeout)."
    survived = [real("killed-serving", "Load weight begin"), "FileNotFoundError: a.json\n", "Decode batch, #token: 1\n"]
    assert verdict(hung, log(real("no-kv-cache"), *survived)) == hung


def test_the_stages_of_a_real_start(log):
    lines = real("killed-serving", "fired up").splitlines(keepends=True)
    stages = [
        stage(log(real("no-kv-cache"), "tracemill: it died; restarting it\n", *lines[:n])) for n in range(len(lines))
    ]
    assert list(dict.fromkeys(stages)) == [
        "starting",
        "connecting its ranks",
        "preparing the model",
        "loading weights",
        "loading weights, 0%",
        "loading weights, 100%",
        "allocating the KV cache",
        "warming up",
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Entering DeepGEMM JIT Pre-Compile session.", "compiling kernels"),
        ("DeepGEMM warmup:  37%|###7      | 6062/16384", "compiling kernels, 37%"),
        ("Running FlashInfer autotune with cache: /cache", "compiling kernels"),
        ("Capture target decode CUDA graph begin. backend=full", "capturing graphs"),
        ("Capturing batches (bs=8 avail_mem=9.20 GB):  50%|#####     | 4/8", "capturing graphs, 50%"),
    ],
)
def test_the_stages_that_only_a_gpu_has(log, line, expected):
    assert stage(log(real("killed-serving", "Memory pool end"), line)) == expected


def test_a_start_that_stalls_in_nccl_names_the_fix_after_minutes_and_at_the_timeout(log):
    stalled = real("killed-serving", "Init parallel begin") + NCCL
    assert stage(log(stalled, silent=30)) == "starting NCCL"
    assert "silent for 3 minutes" in stage(log(stalled, silent=200))
    assert "NCCL_P2P_DISABLE=1" in stage(log(stalled, silent=200))
    late = "SGLang ran past server.launch.ready_timeout (3600 s) before it was ready."
    assert "NCCL_P2P_DISABLE=1" in verdict(late, log(stalled))
    slow_disk = log(stalled, "Load weight begin.\n", silent=3000)
    assert stage(slow_disk) == "loading weights" and verdict(late, slow_disk) == late
