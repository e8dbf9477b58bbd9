"""The two ends of a merge: a source plans it and reads bundles, and a destination applies them.

`manifold.merging` carries the bundles from one to the other.
"""
