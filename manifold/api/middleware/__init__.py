"""What every HTTP face shares: guards, error replies, logs, metrics and the socket."""
