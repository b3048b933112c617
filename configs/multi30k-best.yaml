# Multi30k, English to German, deeper and longer, for a better score.
extends: multi30k
data:
  vocabulary: 5000
model:
  layers: 4
  decoder_layers: 3
  dropout: 0.2
train:
  epochs: 16
  average: 0.995
optimizer:
  weight_decay: 0.03
decode:
  beams: 5
