"""Engines over HTTP. `engine` is the face of `per_request`, `patched` and `plain`.

None of them has checkpoints. Only a KV connector inside the server reaches vLLM's cache. It would
have to follow the paged layout, the sharding and the separate pools for sliding windows and
recurrent state, and that layout has no place for a compact checkpoint's heads of unequal length.
"""
