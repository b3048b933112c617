# A recurrent translator with Bahdanau's attention: additive scores from the previous state.
extends: rnn-plain
model:
  alignment: bahdanau
