"""The blocks that every model is made of: pure Flax NNX modules and functions."""
