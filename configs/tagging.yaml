# Tags words, as in named entities: add data.train, and for a good result, model.pretrained.
extends: classification
task: tagging
train:
  batch_tokens: 512
