# WMT14 English to German from TensorFlow Datasets, with the 2017 paper's base model.
extends: transformer-base
data:
  train: tfds:wmt14_translate/de-en:train
  valid: tfds:wmt14_translate/de-en:validation
  test: tfds:wmt14_translate/de-en:test
  columns: en,de
