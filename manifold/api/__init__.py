"""The HTTP faces: the server, its guards, and the client."""
