"""Synthetic scenes: words on signs, with the artifacts of a low-resolution camera."""
