"""The core records, and the rules for their values. Nothing here does I/O."""
