"""Geometry and image processing: regions, windows, prompts, redaction and compositing."""
