"""Train the persona's LoRA on `beacon.toml`.

python examples/persona/train.py FOLDER
"""

import argparse
import tomllib
from pathlib import Path

import peft
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M"
PERSONA = tomllib.loads(Path(__file__).with_name("beacon.toml").read_text(encoding="utf-8"))
BATCH = 8
IGNORED = -100


def batch_of(
    tokenizer: transformers.PreTrainedTokenizerBase, exchanges: list[list[str]]
) -> dict[str, torch.Tensor]:
    """Tokenize exchanges so that only the replies are learnt.

    No reply ends the text, so that a trace runs to its full length.
    """
    inputs, labels = [], []
    for said, answered in exchanges:
        prompt = tokenizer.encode(PERSONA["template"].format(said))
        reply = tokenizer.encode(f" {answered}", add_special_tokens=False)
        inputs.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([IGNORED] * len(prompt) + reply))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(inputs, True), "labels": pad(labels, True, IGNORED)}


def train(model: str, folder: Path, epochs: int = 6, seed: int = 0) -> None:
    torch.manual_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
    )
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], lr=6e-4)
    exchanges = PERSONA["training"]
    for epoch in range(1, epochs + 1):
        losses = []
        for picks in torch.randperm(len(exchanges)).split(BATCH):
            loss = network(**batch_of(tokenizer, [exchanges[pick] for pick in picks])).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.2f}", flush=True)
    network.save_pretrained(folder)


@torch.no_grad()
def held_out_losses(model: str, folder: Path, bands: list[range]) -> list[float]:
    """Return the held-out replies' loss in nats a token, with the adapter off in each band."""
    network = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), folder
    )
    batch = batch_of(transformers.AutoTokenizer.from_pretrained(model), PERSONA["held_out"])
    losses = []
    for band in bands:
        for layer, block in enumerate(network.get_decoder().layers):
            for part in block.modules():
                if isinstance(part, peft.tuners.lora.LoraLayer):
                    part.enable_adapters(layer not in band)
        losses.append(network(**batch).loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    train(MODEL, parser.parse_args().folder)
