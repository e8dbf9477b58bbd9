"""Checking a store, mending it, and erasing from it."""
