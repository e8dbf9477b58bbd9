"""The in-process engine, on torch and transformers. Importing it does not import torch.

`loading` makes a `decoder`. For each job, `requests` checks it and lays it out, with
`chat_template`, `placeholders` and `tool_use`. Then `decoding` runs the loop, with `adapter_hooks`,
`mount_hooks` and `capture_hooks` on every forward pass, in that order. Under torch.compile,
`compiled` takes the place of the mount hooks. `internals` gives the lab direct access to the model.
"""

from manifold.engines.torch.engine import TorchEngine

__all__ = ["TorchEngine"]
