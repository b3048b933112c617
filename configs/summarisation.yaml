# Fine-tunes a summariser on texts and their summaries: add data.train.
task: summarisation
model:
  pretrained: google-t5/t5-small
train:
  batch_tokens: 4096
