"""Readers for external dataset formats. `source.READERS` lists them."""
