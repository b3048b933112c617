# Tiny Shakespeare by characters, for the lowest loss in three minutes. Raise train.minutes for more.
extends: shakespeare
precision: bfloat16  # On a CPU that lacks it, float32 is faster.
model:
  size: auto  # The dropout and the weight decay follow from the length of the run.
  layers: 4
  width: 160
  heads: 5
  context: 320
train:
  minutes: 2.85
  batch_size: 8
  average: 0.99
  eval_every: 1000
optimizer:
  learning_rate: 0.005
  muon_ratio: 3
  warmup: 30
