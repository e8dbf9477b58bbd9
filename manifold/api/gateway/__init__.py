"""The gateway: an OpenAI-compatible proxy that mounts on request and records every exchange.

This file imports nothing, so that the recorder process starts without loading FastAPI.
"""
