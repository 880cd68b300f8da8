# DeepSeek-V4-Flash on eight GPUs: prefill on the first four, decode on the others, and the router in front.
# SGLang's environment also needs sglang-router and mooncake-transfer-engine. Add `ssh` if the GPUs are elsewhere.
name: deepseek-v4-flash
model:
  path: deepseek-ai/DeepSeek-V4-Flash
server:
  launch:
    device: gpu
    prefill: {args: {tp_size: 4}}
    decode: {args: {tp_size: 4, max_running_requests: 128}}
sources:
  - {preset: opencodeinstruct, limit: 15000, shuffle: true}
  - {preset: openthoughts, limit: 10000, shuffle: true}
  - {preset: ultrachat, limit: 10000, shuffle: true}
sampling: {max_new_tokens: 16384}
output:
  uri: $TRACEMILL_OUTPUT
  exports: [specforge, speculators]
