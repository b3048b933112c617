"""Turns records into batches: holding out, tokenising, caching and packing."""
