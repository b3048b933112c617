# Fine-tunes Whisper on a table of files and texts: add data.train=FILE.
task: speech-recognition
model:
  pretrained: openai/whisper-tiny
train:
  batch_size: 8
