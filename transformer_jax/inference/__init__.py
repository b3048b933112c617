"""Runs trained models on inputs of any length: batching, sampling and beam search."""
