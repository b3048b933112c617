"""A run's settings: the schema, presets, overrides, and the defaults for fine-tuning."""
