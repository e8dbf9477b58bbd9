"""Engines over HTTP. `engine` is the face of `per_request`, `patched` and `plain`."""
