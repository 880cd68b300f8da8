name: imported
model:
  path: model
  family: qwen3
sources:
- path: imported.jsonl
  tokens: 200
output:
  uri: out
  draft_vocab_size: 16
server:
  urls:
  - http://127.0.0.1:9
