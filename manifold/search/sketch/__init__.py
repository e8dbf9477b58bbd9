"""The sketch: int8 codes that rule rows out with certainty, so that few need scoring in full.

Each row's unit vector is split into its part along the space's mean direction (the axis), kept
exactly, and the rest, kept as int8 codes in tiers: two short PCA prefixes, then the whole row. With
each code go bounds on what it leaves out, and Cauchy-Schwarz turns those into an interval for any
score. A basis that fits the data badly gives wide intervals, never wrong ones.

    encoding   fits the basis, and encodes rows with their error bounds
    pruning    narrows the rows, tier by tier, to a few candidates
    cold       does the same in NumPy, until the kernels are loaded
    cache      keeps the sketch on disk, and refits it as the space grows
    kernels    the numba loops that encode
    projection the numba product of rows and directions
    scan       the numba pass over one tier

numba is slow to load, so the modules that need it are imported on use.
"""
