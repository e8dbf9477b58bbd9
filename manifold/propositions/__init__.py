"""The sidecar that turns text into propositions, and both into the keys that search goes by."""
