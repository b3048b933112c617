# Finds answers in a context: add data.train, and for a good result, model.pretrained.
extends: classification
task: question-answering
model:
  context: 384
train:
  batch_tokens: 3072
