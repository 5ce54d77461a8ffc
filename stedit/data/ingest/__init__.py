"""Conversion of records to samples: validation, filters, splits and sheets. Independent of Ray."""
