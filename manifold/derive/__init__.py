"""Derive new States from stored ones: means, differences, sums, slices and projections."""
