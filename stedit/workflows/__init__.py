"""The Python API: one function with a typed result for each CLI command.

Ray takes seconds to import, so these modules import it only after validating their input.
"""
