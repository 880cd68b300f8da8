# One GPU with 24 GB or more. Point TRACEMILL_SGLANG_PYTHON, or server.launch.python, at SGLang's environment.
name: qwen3-8b
model:
  path: Qwen/Qwen3-8B
server:
  launch: {device: gpu}
  queue: gpu  # under Celery, the workers that have the GPUs
sources:
  - {preset: gsm8k}
  - {preset: magicoder, limit: 5000, shuffle: true}
  - {preset: ultrachat, limit: 5000, shuffle: true}
exclude:
  - {preset: gsm8k, split: test}
sampling: {max_new_tokens: 8192}
output:
  uri: $TRACEMILL_OUTPUT  # a folder under TRACEMILL_HOME, unless that variable is set
  exports: [speculators]
  validation_share: 0.01  # the rows on which a drafter is evaluated
