"""Finds and opens files: local, in archives, in buckets and on the web."""
