"""Experiments, and the statistics that judge them."""
