"""Running an engine against a store, and recording what happened."""
