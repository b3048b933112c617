# Fine-tunes DETR on boxes in COCO's format: add data.train=FILE.json or data.train=FILE.json,FOLDER.
task: detection
model:
  pretrained: facebook/detr-resnet-50
train:
  batch_size: 8
  freeze: backbone
