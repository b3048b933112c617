"""The life of a run: planning, training, resuming, loading and comparing."""
