"""Greedy, sampling and beam search, over a step function and a cache."""
