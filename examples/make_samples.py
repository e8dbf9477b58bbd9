"""Write the demo's captures: real SmolLM2-135M activations, laid out as the engine lays them out.

    pip install ".[torch]"
    python examples/make_samples.py manifold/samples/captures

The replies are scripted, and the model reads them. Each deposit holds the mean residual over the
positions that predict its reply. Nothing here imports Manifold, so it also shows how any program
can write deposits.
"""

import hashlib
import json
import sys
import tomllib
from datetime import UTC, datetime, timedelta
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
LAYERS = (14, 29)
START = datetime(2026, 9, 1, 9, tzinfo=UTC)


def capture(model: torch.nn.Module, prompt: list[int], reply: list[int]) -> dict[str, torch.Tensor]:
    """Hooks read each block's own output; `output_hidden_states` would norm the last one."""
    outputs: list[torch.Tensor] = []
    hooks = [
        model.model.layers[layer].register_forward_hook(lambda _, __, out: outputs.append(out[0]))
        for layer in LAYERS
    ]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + reply])).logits[0]
    for hook in hooks:
        hook.remove()
    sampled = slice(len(prompt) - 1, -1)
    probabilities = logits[sampled].float().softmax(-1)
    entropy = torch.special.entr(probabilities).sum(-1)
    summary = torch.stack([entropy, entropy.exp(), probabilities.amax(-1)], dim=1)
    return {
        "residual": torch.stack([rows[sampled].float().mean(0) for rows in outputs]).bfloat16(),
        "residual.index": torch.tensor([[0.0, layer] for layer in LAYERS]),
        "logit": summary.mean(0, keepdim=True),
        "logit.index": torch.zeros(1, 1),
    }


def write_deposit(
    folder: Path, tensors: dict[str, torch.Tensor], request_id: str, when: datetime, tokens: int
) -> str:
    name = f"{when:%Y%m%dT%H%M%S}.000-{request_id}.safetensors"
    metadata = {
        "format": "sigcap-v1",
        "engine": "transformers",
        "tier": "residual_raw",
        "token_reduce": "mean",
        "model": MODEL,
        "session": "demo",
        "request_id": request_id,
        "num_captured_positions": str(tokens),
        "truncated": "false",
        "created_at": f"{when.timestamp():.3f}",
    }
    save_file(tensors, folder / name, metadata)
    return name


def main(folder: Path) -> None:
    script = tomllib.loads(Path(__file__).with_name("sample_conversations.toml").read_text())
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    folder.mkdir(parents=True, exist_ok=True)
    transcript, aliases, when = [], {}, START
    for conversation in script["conversation"]:
        history, turns = "", conversation["turns"]
        for question, answer in zip(turns[::2], turns[1::2], strict=True):
            history += f"User: {question}\nAssistant:"
            reply = tokenizer.encode(f" {answer}")
            digest = hashlib.sha256(history.encode()).hexdigest()
            completion_id = f"chatcmpl-{digest[:16]}"
            tensors = capture(model, tokenizer.encode(history), reply)
            request_id = f"{completion_id}-{digest[16:24]}"
            file_name = write_deposit(folder, tensors, request_id, when, len(reply))
            shared = {"conversation": conversation["id"]}
            recorded = {"request_id": completion_id, "tokenizer": MODEL, "token_ids": reply}
            transcript.append({**shared, "speaker": "user", "text": question})
            transcript.append({**shared, "speaker": "assistant", "text": answer, **recorded})
            history += f" {answer}\n"
            when += timedelta(minutes=1)
        if "name" in conversation:
            aliases[conversation["name"]] = file_name
    (folder / "transcript.jsonl").write_text("".join(f"{json.dumps(t)}\n" for t in transcript))
    (folder / "residuals.json").write_text(json.dumps({"aliases": aliases}, indent=2) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
