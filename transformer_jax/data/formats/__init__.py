"""Reads each file format into named records."""
