"""The store's routes. Each parses, calls the store, and replies."""
