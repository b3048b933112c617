# Labels texts or pairs of texts: add data.train, and for a good result, model.pretrained.
# Without that, the small encoder of masked-lm is trained from scratch.
extends: masked-lm
task: classification
model:
  max_context: 2048  # The context grows to hold the longest text.
train:
  batch_tokens: 1024
optimizer:
  learning_rate: 0.001
