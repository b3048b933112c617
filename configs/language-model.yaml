# A small, fast language model for your own text: add data.train=FILE, a folder or a glob.
# The vocabulary and the length of the run follow from the size of the data.
task: language-model
model:
  layers: 4
  width: 128
  heads: 4
  context: 128
  max_context: 4096  # The context grows to hold the longest answer or conversation.
  qk_norm: true
  activation: squared_relu
  zero_outputs: true
  dropout: 0.1
train:
  batch_tokens: 4096
  average: 0.98  # A small corpus has its best loss while the rate is still high.
optimizer:
  name: muon
  learning_rate: 0.006
  muon_ratio: 2.5
  weight_decay: 0.2
  warmup: 50
decode:
  temperature: 0.8
  top_k: 40
