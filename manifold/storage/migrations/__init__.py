"""Numbered steps from each store format to the next, and the code that runs them.

A step is `format_NNN.sql`, `format_NNN.py` or a package `format_NNN/`, and the highest number is
the current format. A new store runs every step, and an older store or a pulled snapshot runs those
that it lacks. `steps.Migration` says what a step may do, and tests/storage/migrations/steps/ has
worked ones.

Three more rules hold for a step:

- It calls no code that a later format may change, and once it is released it is never edited.
- A new table counts as the user's work, so a change to it calls for a push, and it must be empty in
  an empty store. Name it `derived_*` if it holds only what can be computed again.
- It leaves `spool/` alone, so the recorder must read the entries of every format.

`manifold.storage.catalog` has the rules for a new table, and `tests/formats` keeps a store of each
released format.
"""
