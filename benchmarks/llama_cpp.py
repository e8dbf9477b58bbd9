"""Does llama.cpp add an exported vector where torch does?

`python -m benchmarks.llama_cpp PATH/TO/llama-server` converts a small model to GGUF, and compares
llama.cpp's final hidden states, at every position, with torch's under a hook on each nearby block.
"""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import gguf
import httpx
import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModel, AutoTokenizer

import manifold

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The weather in the mountains was cold, and the travellers decided to"
LAYERS = (1, 15, 29)


def convert(model, tokenizer, folder: Path, path: Path) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring pairs, and transformers the two halves of a head.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(f"model.{name}", [".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def by_llama_cpp(server: str, model: Path, tokens: list[int], *options: object) -> np.ndarray:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [server, "-m", model, "--host", "127.0.0.1", "--port", port, "--offline", *options]
    command += "--embeddings --pooling none -c 256 -t 1 -fa off -ctk f32 -ctv f32".split()
    with (
        subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300) as http,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.ConnectError):
                    if http.get("/health").is_success:
                        reply = http.post("/embeddings", json={"content": tokens})
                        return np.array(reply.raise_for_status().json()[0]["embedding"])
                time.sleep(0.2)
        finally:
            process.kill()
    sys.exit(f"This failed: {' '.join(map(str, command))}")


@torch.no_grad()
def by_torch(model, tokens: list[int], block: int, vector: np.ndarray) -> np.ndarray:
    with model.layers[block].register_forward_hook(lambda _, __, out: out + torch.tensor(vector)):
        return model(torch.tensor([tokens])).last_hidden_state[0].numpy()


def main(server: str, scratch: Path) -> None:
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens, converted = tokenizer.encode(PROMPT), scratch / "model.gguf"
    convert(model, tokenizer, folder, converted)
    vector = np.random.default_rng(0).normal(size=model.config.hidden_size).astype("float32")

    print("Relative error of llama.cpp against torch with the vector at:")
    print("| layer i | block i | block i - 1 | block i + 1 | no block |\n|---|---|---|---|---|")
    with manifold.open(scratch / "store") as store:
        for layer in LAYERS:
            file = store.export(store.add(vector, MODEL, layer), scratch / f"{layer}.gguf").path
            found = by_llama_cpp(server, converted, tokens, "--control-vector", file)
            blocks = [block for block in (layer, layer - 1, layer + 1) if block < len(model.layers)]
            runs = [by_torch(model, tokens, block, vector) for block in blocks]
            runs.append(by_torch(model, tokens, layer, 0 * vector))
            right, *wrong = (np.linalg.norm(found - run) / np.linalg.norm(run) for run in runs)
            cells = [f"{error:.1e}" for error in (right, *wrong)]
            cells[-1:-1] = [""] * (3 - len(blocks))
            print(f"| {layer} | {' | '.join(cells)} |", flush=True)
            if right > min(wrong) / 100:
                sys.exit(f"llama.cpp does not add the vector to the output of block {layer}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
