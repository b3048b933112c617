# Forecasts each series of a CSV with a date column: add data.train=FILE.
task: forecasting
model:
  context: 336
  horizon: 96
  patch_size: 16
  layers: 2
  width: 16
  heads: 2
  feed_forward: 64
  positions: none  # The stem has learned ones of its own.
  norm: none  # A norm on each patch would hide how large it is beside the others.
  zero_outputs: true
  dropout: 0.2
train:
  batch_size: 128
  average: 0.99
optimizer:
  learning_rate: 0.006
  weight_decay: 0.5
