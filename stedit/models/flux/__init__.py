"""The self-prompting FLUX-Fill family."""
