# Pre-trains a small encoder by filling in words: add data.train. Then fine-tune from its run.
task: masked-lm
model:
  layers: 4
  width: 128
  heads: 4
  context: 128
  qk_norm: true
  activation: squared_relu
  zero_outputs: true
  token_types: 2
  dropout: 0.1
train:
  batch_tokens: 4096
optimizer:
  name: muon
  learning_rate: 0.004
  weight_decay: 0.05
  warmup: 50
