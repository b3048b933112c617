"""Checks and times this machine's GPU or TPU, without a network. A CPU does it at a tiny size."""
