"""The MkDocs hooks that generate the reference from the code. Start at `pages`."""
