"""Numbered steps from each store format to the next, and the code that runs them.

A step is `format_NNN.sql`, `format_NNN.py` or a package `format_NNN/`, and the highest number is
the current format. A new store runs every step, and an older store or a pulled snapshot runs those
that it lacks. `steps.Migration` says what a step may do.
There are worked steps in tests/storage/migrations/steps/.
"""
