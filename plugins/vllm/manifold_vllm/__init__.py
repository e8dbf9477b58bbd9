"""Manifold's engine protocol on stock vLLM: `VLLM_PLUGINS=manifold vllm serve MODEL`.

In the API process, `server` takes over the completion routes. It turns a request's captures and
mounts (`wire`) into a `plan` for each prompt, and an `exchange` collects what comes back. In each
worker, `hooks` carry out the plans. Only `server` and `patches` import vLLM.
"""

import os

NAME = "manifold"
"""The plugin's name, and its key in a request, in a reply and in the sampling parameters."""


def register() -> None:
    """Patch vLLM if the operator has named the plugin. vLLM calls this in each of its processes."""
    if NAME in os.environ.get("VLLM_PLUGINS", "").split(","):
        from manifold_vllm import patches

        patches.apply()
