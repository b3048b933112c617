"""Tasks on protein sequences."""
