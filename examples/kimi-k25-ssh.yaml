# Kimi-K2.5 on a box with eight GPUs, from a laptop or a small Airflow host. Change the host and the two paths on it.
name: kimi-k25-ssh
model:
  path: /shared/kimi-k2.5-int4  # on the box; its tokenizer and config are fetched from there
server:
  launch:
    ssh: [root@gpu1]
    python: ~/sglang/bin/python  # on the box
    args: {tp_size: 8}
sources:
  - {preset: opencodeinstruct, limit: 15000, shuffle: true}
  - {preset: openthoughts, limit: 10000, shuffle: true}
  - {preset: ultrachat, limit: 10000, shuffle: true}
sampling: {temperature: 1.0, top_p: 0.95, max_new_tokens: 16384}
generate: {concurrency: 128}
output:
  uri: $TRACEMILL_OUTPUT
  exports: [specforge, speculators]
