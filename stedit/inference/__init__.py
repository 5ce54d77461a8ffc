"""The editor and its pipeline from a request to model passes. Only `editor` imports torch."""
