# Tells a user's next item: add data.train=FILE, with rows of user, item and time, or a history a line.
task: recommendation
model:
  layers: 2
  width: 64
  heads: 2
  context: 50
  positions: rotary
  zero_outputs: true
  dropout: 0.5
train:
  batch_tokens: 2048
  label_smoothing: 0.1
  average: 0.98
optimizer:
  name: muon
  learning_rate: 0.004
  weight_decay: 0.6
  warmup: 50
