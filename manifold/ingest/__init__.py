"""Getting States, names and turns into the store, and out of it again."""
