"""The devices, how a model computes on each, and the settings of the whole process."""
