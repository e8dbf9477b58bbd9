"""Ruling rows out with certainty, so that only a handful need scoring in full.

Each row's unit vector is split into its part along the space's mean direction, kept exactly, and
the rest, kept as int8 codes in tiers: two short PCA prefixes, then the whole row. With each code
go bounds on what it leaves out, and Cauchy-Schwarz turns those into an interval for any score.
A basis that fits the data badly gives wide intervals, never wrong ones.

    basis     the directions, and the rounding that they allow for
    tiers     rows and queries in that basis
    pruning   from intervals to the few candidates
    keeper    the cache on disk, and refitting as a space grows
    kernels, scan, compiling   the compiled loops
"""
