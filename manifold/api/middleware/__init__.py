"""What the store's server, the gateway and the engine server share.

That is access control and size limits, error responses, web pages, logs, metrics and the socket.
"""
