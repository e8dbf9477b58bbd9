"""The store's HTTP server, which `manifold serve` runs."""
