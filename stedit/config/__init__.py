"""Recipes: their schema, the built-in files, and command-line overrides."""
