# Eight GPUs of 96 GB or more, nightly. The DAG starts paused: set output.uri, then switch it on.
name: kimi-k25
schedule: "0 2 * * *"
refresh: new
model:
  path: moonshotai/Kimi-K2.5
server:
  launch: {device: gpu}
  queue: gpu  # under Celery, the workers that have the GPUs
sources:  # 88,000 prompts
  - {preset: glaive, limit: 10000, shuffle: true}
  - {preset: opencodeinstruct, limit: 15000, shuffle: true}
  - {preset: magicoder, limit: 10000, shuffle: true}
  - {preset: mixture-of-thoughts, limit: 15000, shuffle: true}
  - {preset: openthoughts, limit: 10000, shuffle: true}
  - {preset: ultrachat, limit: 10000, shuffle: true}
  - {preset: sharegpt, limit: 10000, shuffle: true}
  - {preset: swe-agent, limit: 8000, shuffle: true}
output:
  uri: s3://datasets/eagle3
  exports: [specforge, speculators]
  draft_vocab_size: 32000
