# DeepSeek-V4-Flash from SGLang's image, on all GPUs of a box. The flags are those of SGLang's cookbook for these GPUs.
name: deepseek-v4-flash
model: {path: deepseek-ai/DeepSeek-V4-Flash}
server:
  launch:
    ssh: [gpu1]
    image: lmsysorg/sglang:v1.0.1
    replicas: auto
sources:
  - {preset: opencodeinstruct, limit: 15000, shuffle: true}
  - {preset: openthoughts, limit: 10000, shuffle: true}
  - {preset: ultrachat, limit: 10000, shuffle: true}
output:
  uri: $TRACEMILL_OUTPUT
  exports: [specforge, speculators]
