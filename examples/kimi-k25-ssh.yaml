# Kimi-K2.5 on a box with eight GPUs of 96 GB or more, from a laptop or a small Airflow host.
name: kimi-k25-ssh
model: {path: moonshotai/Kimi-K2.5}  # or a folder on the box
server:
  launch:
    ssh: [root@gpu1]
    python: ~/sglang/bin/python  # on the box
sources:
  - {preset: opencodeinstruct, limit: 15000, shuffle: true}
  - {preset: openthoughts, limit: 10000, shuffle: true}
  - {preset: ultrachat, limit: 10000, shuffle: true}
output:
  uri: $TRACEMILL_OUTPUT
  exports: [specforge, speculators]
