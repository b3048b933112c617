# A translator for your own pairs: add data.train=FILE or data.train=SOURCE,TARGET.
# Its size, its rates and the length of the run follow from the data and the device.
task: translation
data:
  copying: 0.12
model:
  size: auto
  max_context: 2048  # The context grows to hold the longest pair.
  positions: rotary+sinusoidal  # The sinusoids tell cross-attention where a source token stands.
  qk_norm: true
  activation: squared_relu
  zero_outputs: true
train:
  label_smoothing: 0.1
optimizer:
  name: muon
decode:
  beams: 4
  early_stopping: false
