# A recurrent translator with Luong's attention: scores from the current state, and input feeding.
extends: rnn-plain
model:
  alignment: general  # or dot, or concat
