# Tiny Shakespeare by characters, in seconds: the first 90% against the last 10%.
task: language-model
data:
  train: https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt
  units: characters
  holdout: 0.1
model:
  layers: 2
  width: 96
  heads: 3
  context: 64
  qk_norm: true
  activation: squared_relu
  zero_outputs: true
  tie_embeddings: false
train:
  steps: 250
  batch_size: 16
  eval_every: 500
optimizer:
  name: muon
  learning_rate: 0.008
  muon_ratio: 5
  warmup: 0
decode:
  temperature: 0.8
  top_k: 40
