# A small ViT for class folders: add data.train=FOLDER, and for a good result, model.pretrained.
task: image-classification
model:
  image_size: 32
  patch_size: 4
  layers: 4
  width: 64
  heads: 4
  feed_forward: 192
  positions: none  # The stem has learned ones of its own.
  qk_norm: true
  activation: squared_relu
  zero_outputs: true
train:
  batch_size: 32
  label_smoothing: 0.1
optimizer:
  name: muon
  learning_rate: 0.003
  weight_decay: 0.1
