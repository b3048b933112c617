"""Attention: the module, its masks, its mechanisms, and the kernels that compute it."""
