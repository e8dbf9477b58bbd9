"""What capture adds to generation, and the engine against transformers' own loop."""

from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.measure import Report, medians
from manifold.engines.protocol import CaptureParams, Job, SamplingParams
from manifold.engines.torch import TorchEngine

_MODEL = "HuggingFaceTB/SmolLM2-135M"
_PROMPT = "The residual stream of a transformer is the sum of what every block has written, so"
_TOKENS = 32
_ROUNDS = 20
_CAPTURES = {
    "last layer, `last`": CaptureParams(policy="last"),
    "all layers, `all`": CaptureParams("all", "all"),
}


def capture(report: Report, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = "auto" if device == "cuda" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    engine = TorchEngine(model, name=_MODEL, tokenizer=tokenizer, device=device)

    def run(kept: CaptureParams | None) -> None:
        engine.run(Job([_PROMPT], SamplingParams(_TOKENS, min_tokens=_TOKENS), kept))

    def generate() -> None:
        inputs = tokenizer(_PROMPT, return_tensors="pt").to(device)
        lengths = {"max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS}
        tokenizer.decode(model.generate(**inputs, **lengths, do_sample=False)[0])

    capturing = {name: partial(run, kept) for name, kept in _CAPTURES.items()}
    seconds = medians({"plain": partial(run, None), "generate": generate, **capturing}, _ROUNDS)
    plain = seconds["plain"]
    report.note(f"SmolLM2-135M on {device}, no capture", f"{_TOKENS / plain:.1f} tokens/s")
    for name in _CAPTURES:
        report.figure(f"time added by capture: {name}", 100 * (seconds[name] / plain - 1), "%")
    report.note("speed against transformers' `generate`", f"{seconds['generate'] / plain:.2f}x")
