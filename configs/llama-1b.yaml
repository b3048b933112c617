# A Llama of 1.1 billion parameters with grouped heads, trained from scratch: add data.train.
task: language-model
data:
  vocabulary: 32000
model:
  size: auto  # for the learning rate
  layers: 22
  width: 2048
  heads: 32
  kv_heads: 4
  feed_forward: 5632
  context: 2048
  activation: silu
  gated: true
  tie_embeddings: false
  scale_embeddings: false
  zero_outputs: true
  dropout: 0
train:
  steps: 50000
  batch_size: 256
  patience: 0
  average: 0
optimizer:
  beta2: 0.95
  weight_decay: 0.1
  schedule: cosine
  warmup: 2000
  floor: 0.1
decode:
  temperature: 0.8
  top_k: 40
