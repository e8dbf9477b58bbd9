"""The store's own HTTP face, which `manifold serve` runs."""
