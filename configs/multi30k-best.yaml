# Multi30k in both directions, with R-Drop. docs/translation.md has a second command that finishes it.
extends: multi30k
data:
  vocabulary: 5000
  copying: 0
  both_directions: true
model:
  layers: 4
  decoder_layers: 3
  width: 192
  heads: 6
  feed_forward: 512
  dropout: 0.22
  r_drop: 2
train:
  epochs: 24
  batch_tokens: 3072
  average: 0.997
  eval_every: 1000
optimizer:
  learning_rate: 0.005
  weight_decay: 0.12
decode:
  beams: 5
