# A translator to run elsewhere: `export` writes it as an M2M-100, which transformers loads and
# CTranslate2 converts. It is `translation` with the block that those have.
extends: translation
model:
  positions: sinusoidal
  sinusoids: fairseq
  norm: layer
  qk_norm: false
  activation: relu
  attention_bias: true
  feed_forward_bias: true
