# Llama 2's 7-billion shape, trained from scratch: add data.train. It needs several devices.
extends: llama-1b
model:
  layers: 32
  width: 4096
  heads: 32
  kv_heads: null
  feed_forward: 11008
  context: 4096
train:
  steps: 250000
  batch_size: 256
compute:
  scan: true
