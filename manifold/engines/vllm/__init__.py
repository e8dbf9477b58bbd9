"""A client of the patched vLLM, over its `/signals/*` routes and its capture folder."""
