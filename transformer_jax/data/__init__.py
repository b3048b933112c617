"""From files to batches, with NumPy and Grain. Nothing here knows a model."""
