"""Turns text into token ids and back, and learns vocabularies."""
