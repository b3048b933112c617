# A small, fast translator for your own pairs: add data.train=FILE or data.train=SOURCE,TARGET.
# The vocabulary and the length of the run follow from the size of the data.
task: translation
model:
  layers: 3
  decoder_layers: 2
  width: 128
  heads: 4
  context: 256
  max_context: 2048  # The context grows to hold the longest pair.
  positions: rotary+sinusoidal  # The sinusoids tell cross-attention where a source token stands.
  qk_norm: true
  activation: squared_relu
  zero_outputs: true
  dropout: 0.15
train:
  batch_tokens: 2560
  label_smoothing: 0.1
  average: 0.97  # A small corpus has its best loss while the rate is still high.
optimizer:
  name: muon
  learning_rate: 0.006
  muon_ratio: 2.5
  weight_decay: 0.1
  warmup: 50
decode:
  beams: 4
