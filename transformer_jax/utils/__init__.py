"""Helpers that know nothing of models: files, settings, messages and optional libraries."""
