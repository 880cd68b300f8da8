"""A parser and a resolver of SGLang's shape. tests/launch/plan/test_real_resolver.py has the real ones."""

import builtins
import os
import random
from pathlib import Path
from types import SimpleNamespace

DP_ATTENTION_HANDSHAKE_PORT_DELTA = 13

TEXTS = """model-path served-model-name tokenizer-path host config quantization reasoning-parser tool-call-parser device
dtype kv-cache-dtype attention-backend grammar-backend moe-runner-backend dist-init-addr disaggregation-mode
disaggregation-transfer-backend disaggregation-decode-retraction-backup speculative-algorithm
speculative-draft-model-path"""
NUMBERS = """port max-running-requests cuda-graph-max-bs-decode watchdog-timeout max-total-tokens context-length
chunked-prefill-size node-rank base-gpu-id disaggregation-bootstrap-port stream-interval cpu-offload-gb
offload-group-size gpu-id-step speculative-num-steps speculative-eagle-topk speculative-num-draft-tokens"""
SIZES = "tp-size pp-size dp-size ep-size attn-dp-size nnodes"
SWITCHES = "incremental-streaming-output trust-remote-code allow-auto-truncate disable-overlap-schedule"


class ServerArgs(SimpleNamespace):
    @staticmethod
    def add_cli_args(parser):
        for names, how in (
            (TEXTS, {}),
            (NUMBERS, {"type": int}),
            (SIZES, {"type": int, "default": 1}),
            (SWITCHES, {"action": "store_true"}),
            ("mem-fraction-static", {"type": float}),
        ):
            for name in names.split():
                parser.add_argument(f"--{name}", **how)

    @classmethod
    def from_cli_args(cls, given):
        defaults = {
            "mem_fraction_static": 0.8,
            "kv_cache_dtype": "fp8_e4m3" if given.attention_backend == "for_fp8" else "auto",
            "random_seed": random.randrange(2**30),
            "disaggregation_mode": "null",
            "disaggregation_transfer_backend": "fake",
        }
        return cls(**defaults | {name: value for name, value in vars(given).items() if value is not None})

    def check_server_args(self):
        trouble = Path(os.environ["SCRIPTED"]).with_name("resolver-trouble")  # an exception's name, and a flag it needs
        if trouble.exists():
            kind, flag = trouble.read_text().split()
            if hasattr(self, flag):
                raise getattr(builtins, kind)("the device is busy")
        if self.tp_size % self.attn_dp_size:
            raise ValueError("attn_dp_size must divide tp_size")


class PortArgs:
    @staticmethod
    def init_new(args):
        return SimpleNamespace(tokenizer="tcp://127.0.0.1:30234" if args.attn_dp_size > 1 else "ipc://file")
