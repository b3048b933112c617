# A language model for your own text: add data.train=FILE, a folder or a glob.
# Its size, its rates and the length of the run follow from the data and the device.
task: language-model
model:
  size: auto
  max_context: 4096  # The context grows to hold the longest answer or conversation.
  qk_norm: true
  activation: squared_relu
  zero_outputs: true
optimizer:
  name: muon
decode:
  temperature: 0.8
  top_k: 40
