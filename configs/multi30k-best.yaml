# Multi30k, English to German, deeper and longer, for a better score.
extends: multi30k
data:
  vocabulary: 5000
  copying: 0
model:
  layers: 4
  decoder_layers: 3
  feed_forward: 384
  dropout: 0.25
train:
  epochs: 20
  batch_tokens: 2560
  average: 0.995
optimizer:
  weight_decay: 0.1
decode:
  beams: 5
  early_stopping: never
