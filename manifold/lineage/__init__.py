"""Lineage is recorded, never inferred, and a walk fails closed where the record does not reach."""
