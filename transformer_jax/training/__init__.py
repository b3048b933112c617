"""The one loop, and all that keeps it running. Nothing here knows a task by name."""
