# A recurrent translator without attention: the whole source must fit one vector.
# Add data.train=FILE or data.train=SOURCE,TARGET.
task: translation
model:
  recurrent: gru
  alignment: none
  layers: 1
  width: 192
  context: 256
  max_context: 2048
  dropout: 0.1
data:
  pack: false  # Many short rows suit a loop over the length better than a few long ones.
train:
  batch_tokens: 2560
  label_smoothing: 0.1
optimizer:
  name: muon
  learning_rate: 0.006
  muon_ratio: 2.5
  weight_decay: 0.05
  warmup: 50
decode:
  beams: 4
