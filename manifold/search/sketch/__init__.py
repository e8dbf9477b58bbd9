"""The sketch: int8 codes that rule rows out with certainty, so that few need scoring in full.

Each row's unit vector is split into its part along the space's mean direction (the axis), kept
exactly, and the rest, kept as int8 codes in tiers: up to three bands of principal directions, then
the whole row. With each code go bounds on what it leaves out, and Cauchy-Schwarz turns those into a
ceiling for any score. A basis that fits the data badly gives loose ceilings, never wrong ones.

    encoding   fits the basis, and encodes rows with their error bounds
    pruning    narrows the rows to a few candidates, and shares the work among threads
    cold       does the same in NumPy, until the kernels are loaded
    cache      keeps the sketch on disk, and refits it as the space grows
    kernels    the numba loops that encode
    projection the numba product of rows and directions
    scan       the numba passes that take one query through the tiers
    intrinsics the vector and atomic operations that those passes need

numba is slow to load, so the modules that need it are imported on use.
"""
