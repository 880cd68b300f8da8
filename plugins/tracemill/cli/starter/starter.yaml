# One recipe is one data set and one DAG, tracemill_<name>. As it stands, this one runs on a CPU.
# Try `tracemill check` on it, then `tracemill run`, or trigger its DAG.
name: starter
# schedule: "0 2 * * *"

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct  # yours, such as Qwen/Qwen3-8B; its reasoning is detected

server:
  launch: {device: cpu}  # on GPUs: {args: {tp_size: 8}, python: /path/to/sglang/bin/python}
  # urls: [http://gpu1:30000]  # in place of launch

sources:
  - {path: starter/prompts.jsonl}
  # - {preset: gsm8k, limit: 1000}

sampling: {max_new_tokens: 256}  # a reasoning model needs 8192 or more

output:
  uri: $TRACEMILL_OUTPUT  # a folder under TRACEMILL_HOME, unless that variable is set; or s3://bucket/prefix
  # exports: [speculators, specforge]
