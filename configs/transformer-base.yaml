# The base model of "Attention Is All You Need" (Vaswani et al., 2017): add data.train.
task: translation
data:
  vocabulary: 37000  # shared by source and target
model:
  layers: 6
  width: 512
  heads: 8
  context: 256
  max_context: 2048
  positions: sinusoidal
  norm: layer
  norm_place: post
  activation: relu
  attention_bias: false
  feed_forward_bias: true
  tie_embeddings: true
  scale_embeddings: true
  dropout: 0.1
train:
  steps: 100000
  batch_tokens: 25000
  label_smoothing: 0.1
  average: 0.9995  # The paper averages its last checkpoints; a moving average stands in for that.
  patience: 0
optimizer:
  name: adamw  # Without weight decay, this is Adam.
  learning_rate: 6.98771e-4  # (width * warmup) ^ -0.5
  momentum: 0.9
  beta2: 0.98
  epsilon: 1.0e-9
  clip: 0
  schedule: inverse_sqrt
  warmup: 4000
decode:
  beams: 4
  length_penalty: 0.6
