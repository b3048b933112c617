"""The demo and its data, none of which comes from a network."""
