name: curated
model:
  path: model
  family: qwen3
sources:
- path: curated.jsonl
  reference_column: answer
  grade: exact
  keep_columns:
  - level
  keep_replies: correct
  sampling:
    temperature: 0.3
output:
  uri: out
  share_files: true
  exports:
  - sft
  draft_vocab_size: 16
server:
  urls:
  - http://127.0.0.1:9
