# The big model of "Attention Is All You Need" (Vaswani et al., 2017): add data.train.
extends: transformer-base
model:
  width: 1024
  heads: 16
  dropout: 0.3
train:
  steps: 300000
optimizer:
  learning_rate: 4.94106e-4  # (width * warmup) ^ -0.5
