# Multi30k, English to German, larger and longer and with R-Drop, for a better score.
extends: multi30k
data:
  vocabulary: 5000
  copying: 0
model:
  layers: 4
  decoder_layers: 3
  width: 160
  heads: 5
  feed_forward: 448
  dropout: 0.25
  r_drop: 2
train:
  epochs: 34
  batch_tokens: 2560
  average: 0.997
  eval_every: 1000
optimizer:
  learning_rate: 0.005
  weight_decay: 0.12
decode:
  beams: 5
  length_penalty: 1.8
