"""Estimates of a run's memory, storage and time, computed without loading any weights."""
