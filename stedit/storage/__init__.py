"""Paths on a local disk or S3, stored records, leases, and downloads of base models."""
