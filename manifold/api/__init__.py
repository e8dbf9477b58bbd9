"""The faces that other programs speak to, and the client that speaks to the store's."""
