"""What the store's server, the gateway and the engine server share.

That is access control and size limits, error responses, logs, metrics and the listening socket.
"""
