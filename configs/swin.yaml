# A small Swin for class folders: add data.train=FOLDER.
extends: image-classification
model:
  patch_size: 2
  stages: [2, 2, 2]
  window: 4
  width: 32
  heads: 1
  feed_forward: 96
