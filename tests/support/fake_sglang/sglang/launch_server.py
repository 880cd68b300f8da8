"""The scripted server, started as SGLang is. SCRIPTED names a JSON file of its behaviour, with these extra keys:

die             it exits at once with these words
load_seconds    it takes so long to load
loading_file    it loads for as long as this file exists
ignore_sigterm  only SIGKILL ends it
hang_file       it hangs once this file appears
with_flag       further behaviour, by the flag and value that bring it, such as "tp_size=2"
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from sglang.srt.server_args import ServerArgs

parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
args = parser.parse_args()
script = json.loads(Path(os.environ["SCRIPTED"]).read_text())
for condition, behaviour in script.pop("with_flag", {}).items():
    name, _, value = condition.partition("=")
    script |= behaviour if str(getattr(args, name)) == value else {}
key = json.loads(Path(args.config).read_text().partition(": ")[2]) if args.config else None
print(f"[start] server_args={args}, api_key={key}")
with Path(os.environ["SCRIPTED"]).with_suffix(".starts").open("a") as starts:
    values = {name: os.environ.get(name) for name in ("PATH", "OMP_NUM_THREADS", "SGLANG_WARMUP_TIMEOUT", "HOST_NAME")}
    starts.write(json.dumps({"pid": os.getpid(), "argv": sys.argv[1:], "env": sorted(os.environ), **values}) + "\n")

if script.pop("ignore_sigterm", False):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"])  # as SGLang has its scheduler
if last_words := script.pop("die", os.environ.get("DIE")):
    sys.exit(last_words)
print("[start] Load weight begin.")
time.sleep(script.pop("load_seconds", 0))
loading_file = Path(script.pop("loading_file", "/nonexistent"))
while loading_file.exists():
    time.sleep(0.05)
if args.nnodes > 1:  # the ranks find each other, and none notices when another dies
    head, _, port = args.dist_init_addr.partition(":")
    while args.node_rank:
        try:
            peers = [socket.create_connection((head, int(port)))]
            signal.pause()
        except OSError:
            time.sleep(0.1)
    store = socket.create_server((head, int(port)))
    peers = [store.accept() for _ in range(1, args.nnodes)]
if args.disaggregation_bootstrap_port:
    bootstrap = socket.create_server((args.host, args.disaggregation_bootstrap_port))
if args.disaggregation_mode:
    script |= {"flags": {"disaggregation_mode": args.disaggregation_mode}, "incremental": True, "logprobs": None}
if args.disaggregation_mode == "prefill":  # the router passes on only the decode server's reply
    script |= {"ledger_file": None, "delay": 0, "seconds_per_token": 0}
if args.speculative_draft_model_path:  # tests/support/drafters.py says there how the server is to behave
    folder = Path(args.speculative_draft_model_path)
    (folder / "model.safetensors").stat()
    script |= json.loads((folder / "config.json").read_text())["scripted"]
    script["flags"] = {name: value for name, value in vars(args).items() if name.startswith("speculative")}
if batching := script.get("batching"):
    batching["slots"] = args.max_running_requests or batching.get("slots", 64)
    batching["pool"] = args.max_total_tokens or batching.get("pool", 10**6)
    batching["gpus"] = args.tp_size
    shown = {name: getattr(args, name) for name in ("tp_size", "attn_dp_size", "max_total_tokens")}
    script["flags"] = shown | script.get("flags", {})

from tests.support.scripted import Behaviour, Scripted  # noqa: E402  It takes seconds, and only a server needs it.

hang_file = Path(script.pop("hang_file", "/nonexistent"))
behaviour = Behaviour(args.model_path, args.served_model_name, **{"api_key": key, **script})
Scripted(behaviour, args.port, own_process=True, host=args.host).start()
while True:
    time.sleep(0.05)
    if hang_file.exists():
        hang_file.unlink()
        behaviour.hung = True
