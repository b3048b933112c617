# DPO on rows with a prompt, chosen and rejected: add data.train and model.pretrained.
task: preference
train:
  batch_size: 16
