"""Run an engine against a store, and record its turns, States and receipts."""
