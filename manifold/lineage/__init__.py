"""Record and walk the edges between States.

Lineage is recorded, never inferred, and a walk fails closed where the record stops.
"""
