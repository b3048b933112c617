# GPT-2's smallest shape, trained from scratch: add data.train.
task: language-model
data:
  vocabulary: 50257
model:
  size: auto  # for the learning rate
  layers: 12
  width: 768
  heads: 12
  context: 1024
  positions: learned
  norm: layer
  activation: gelu_tanh
  attention_bias: true
  feed_forward_bias: true
  scale_embeddings: false
  zero_outputs: true
  dropout: 0
train:
  steps: 20000
  batch_size: 512
  patience: 0
  average: 0
optimizer:
  beta2: 0.95
  weight_decay: 0.1
  schedule: cosine
  warmup: 700
  floor: 0.1
decode:
  temperature: 0.8
  top_k: 40
