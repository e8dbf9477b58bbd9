"""The in-process engine, on torch and transformers.

engine     the public face; importable without torch
loading    a hub id, folder or object -> a model, its tokenizer and its name (with `adapters`)
decoder    the model's blocks, and one forward pass with hooks on them
plans      a job, checked and made concrete (with `prompts` and `writes`)
batches    the decode loop: `steps` say where positions lie, `writes` and `taps` act on them,
           `sampling` picks tokens, `replies` make text of them, and `deposits` the file
shifts     fitted adapters, as hooks; `readings` collects their pairs and scores them
graphs     the compiled lane, where `buffers` take the place of the hooks that write
"""

from manifold.engines.torch.engine import TorchEngine

__all__ = ["TorchEngine"]
