# The One Billion Word benchmark from TensorFlow Datasets, with sentences packed into rows.
task: language-model
data:
  train: tfds:lm1b:train
  test: tfds:lm1b:test
  vocabulary: 32000
model:
  size: auto  # for the learning rate
  layers: 12
  width: 768
  heads: 12
  context: 256
  qk_norm: true
  activation: squared_relu
  zero_outputs: true
  dropout: 0
train:
  steps: 50000
  batch_tokens: 65536
  patience: 0
  average: 0
optimizer:
  name: muon
  weight_decay: 0.05
  warmup: 500
compute:
  scan: true
decode:
  temperature: 0.8
  top_k: 40
