"""Write the demo's samples, with real SmolLM2-135M models.

    pip install ".[torch]"
    python examples/make_samples.py manifold/samples

captures/ and traces/ are laid out as the engine lays them out. Their replies are scripted, and the
model reads them. A deposit in captures/ holds the mean residual over the positions that predict its
reply, and one in traces/ a row for each token of a fact. Those two are written without Manifold, so
they also show how any program can write deposits.

chats/ is what Manifold recorded while the Instruct model generated its own replies.
"""

import hashlib
import json
import sys
import tempfile
import tomllib
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import manifold
from manifold import operations
from manifold.merge.records import BundleQuery

MODEL = "HuggingFaceTB/SmolLM2-135M"
LAYERS = (14, 29)
TRACE_LAYER = 2
START = datetime(2026, 9, 1, 9, tzinfo=UTC)


def read(
    model: torch.nn.Module, tokens: list[int], layers: tuple[int, ...]
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Hooks read each block's own output; `output_hidden_states` would norm the last one."""
    outputs: list[torch.Tensor] = []
    hooks = [
        model.model.layers[layer].register_forward_hook(lambda _, __, out: outputs.append(out[0]))
        for layer in layers
    ]
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0]
    for hook in hooks:
        hook.remove()
    return outputs, logits


def capture(model: torch.nn.Module, prompt: list[int], reply: list[int]) -> dict[str, torch.Tensor]:
    outputs, logits = read(model, prompt + reply, LAYERS)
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
        "token_reduce": "mean" if "logit" in tensors else "all",
        "model": MODEL,
        "session": "demo",
        "request_id": request_id,
        "num_captured_positions": str(tokens),
        "truncated": "false",
        "created_at": f"{when.timestamp():.3f}",
    }
    save_file(tensors, folder / name, metadata)
    return name


def write_transcript(folder: Path, turns: list[dict[str, object]]) -> None:
    (folder / "transcript.jsonl").write_text("".join(f"{json.dumps(turn)}\n" for turn in turns))


def write_traces(folder: Path, model: torch.nn.Module, tokenizer: Any, facts: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    transcript = []
    for number, fact in enumerate(facts, 1):
        tokens, digest = tokenizer.encode(fact), hashlib.sha256(fact.encode()).hexdigest()
        (rows,), _ = read(model, tokens, (TRACE_LAYER,))
        # Position 0 is a prompt's last token.
        index = torch.tensor([[float(at), TRACE_LAYER] for at in range(1 - len(tokens), 1)])
        tensors, when = {"residual": rows, "residual.index": index}, START + timedelta(hours=number)
        write_deposit(folder, tensors, f"cmpl-{digest[:16]}-{digest[16:24]}", when, len(tokens))
        turn = {"conversation": f"fact-{number}", "speaker": "user", "text": fact}
        transcript.append({**turn, "request_id": f"cmpl-{digest[:16]}"})
    write_transcript(folder, transcript)


def write_conversations(
    folder: Path, model: torch.nn.Module, tokenizer: Any, conversations: list[dict[str, Any]]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    transcript, aliases, when = [], {}, START
    for conversation in conversations:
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
    write_transcript(folder, transcript)
    (folder / "residuals.json").write_text(json.dumps({"aliases": aliases}, indent=2) + "\n")


def write_chats(folder: Path, chats: list[dict[str, Any]], compact: dict[str, Any]) -> None:
    """Run the chats, and write the two bundles that would merge them, and a checkpoint's file."""
    folder.mkdir(parents=True, exist_ok=True)
    engine = manifold.TorchEngine(f"{MODEL}-Instruct", dtype="bfloat16")
    with tempfile.TemporaryDirectory() as scratch, manifold.open(scratch) as store:
        for chat in chats:
            print(store.generate(engine, max_tokens=48, **chat).text)
        store.compact(engine, **compact)
        (segment,) = store.backend.storage.checkpoints.files()
        saved = store.backend.storage.checkpoint_files.view(segment)
        (folder / "checkpoint.safetensors").write_bytes(saved)

        def write(name: str, **query: Any) -> Any:
            bundle = store.backend.call(operations.read_bundle, BundleQuery(**query))
            (folder / name).write_text(bundle.model_dump_json() + "\n")
            return bundle

        plan = store.backend.call(operations.plan_merge)
        said = write("turns.json", conversations={c.name: c.turns for c in plan.conversations})
        turns, states = [t.key for c in said.conversations for t in c.turns], list(plan.states)
        write("states.json", turns=turns, receipts=plan.receipts, states=states, with_tensor=states)


def main(folder: Path) -> None:
    script = tomllib.loads(Path(__file__).with_name("sample_conversations.toml").read_text())
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    write_conversations(folder / "captures", model, tokenizer, script["conversation"])
    write_traces(folder / "traces", model, tokenizer, script["facts"])
    write_chats(folder / "chats", script["chat"], script["compact"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
