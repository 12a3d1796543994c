"""Times one decoded token of a small Llama-style model with a key-value cache, beside eager.

    python benchmarks/latency/decoding.py --device cuda --precision bf16

The model has SmolLM2-135M's shape and random weights. On a GPU, eager is replayed in a CUDA graph. The share of memory
bandwidth is the weights' bytes each second, over the rate at which PyTorch sums a tensor of 2 GB.
"""

import argparse
import json
from pathlib import Path

import torch
from timing import measure, relative_error, replayed
from torch import nn
from torch.nn import functional

import buildtool

WIDTH, HEADS, SHARED_HEADS, INNER, LAYERS, VOCABULARY, CONTEXT = 576, 9, 3, 1536, 30, 49152, 256
SIZE = WIDTH // HEADS


def rotated(x, cosines, sines):
    return x * cosines + torch.cat((-x[..., SIZE // 2 :], x[..., : SIZE // 2]), -1) * sines


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.query, self.out, self.key, self.value, self.gate, self.up = (
            nn.Linear(WIDTH, outputs, bias=False) for outputs in (WIDTH, SHARED_HEADS * SIZE, INNER) for _ in range(2)
        )
        self.down = nn.Linear(INNER, WIDTH, bias=False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, SHARED_HEADS, CONTEXT, SIZE))

    def forward(self, x, position, rotation, seen):
        normed = self.first_norm(x)
        query, key, value = (part(normed).view(1, -1, 1, SIZE) for part in (self.query, self.key, self.value))
        self.keys.index_copy_(2, position, rotated(key, *rotation))
        self.values.index_copy_(2, position, value)
        query = rotated(query, *rotation)
        attended = functional.scaled_dot_product_attention(query, self.keys, self.values, seen, enable_gqa=True)
        x = x + self.out(attended.reshape(1, WIDTH))
        normed = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    def __init__(self, layers=LAYERS):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH, 1e-5)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        angles = torch.outer(torch.arange(CONTEXT), 1e5 ** -(torch.arange(SIZE) % (SIZE // 2) * 2 / SIZE))
        self.register_buffer("cosines", angles.cos())
        self.register_buffer("sines", angles.sin())

    def forward(self, token, position):
        x, rotation = self.words(token), (self.cosines[position], self.sines[position])
        seen = (torch.arange(CONTEXT, device=token.device) <= position).view(1, 1, 1, CONTEXT)
        for layer in self.layers:
            x = layer(x, position, rotation, seen)
        return self.head(self.norm(x))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--folder", type=Path, default=Path(".buildtool/benchmarks/decoding"))
    parser.add_argument("--build-only", action="store_true")
    options = parser.parse_args()

    recipe = {
        "name": "decoder",
        "model": {"python": f"{Path(__file__).resolve()}:Decoder", "args": {"layers": options.layers}},
        "inputs": {
            "token": {"dtype": "int64", "shape": [1], "range": [0, VOCABULARY - 1]},
            "position": {"dtype": "int64", "shape": [1], "range": [0, CONTEXT - 1]},
        },
        "target": options.device,
        "precision": options.precision,
    }
    folder = options.folder / options.device
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    buildtool.build(folder / "recipe.yaml", output=folder, build_dir=folder / "build")
    if options.build_only:
        return

    compiled = buildtool.load(folder / "decoder-0.1.0", precision=options.precision)
    model = Decoder(options.layers).eval().to(options.device)
    for step in range(8):
        inputs = [torch.tensor([number], device=options.device) for number in (7 * step, step)]
        error = relative_error(compiled(*inputs)["output_0"], model(*inputs))
    model.to({"fp32": torch.float32, "bf16": torch.bfloat16}[options.precision])
    large = torch.ones(1 << 29, device=options.device)
    calls = {"buildtool": lambda: compiled(*inputs), "eager": lambda: model(*inputs), "bandwidth": large.sum}
    if options.device == "cuda":
        calls["eager"] = replayed(calls["eager"])
    times = measure(calls, options.device, 1.0)
    weights = sum(each.nbytes for each in model.parameters()) - model.words.weight.nbytes
    bandwidth = large.nbytes / times["bandwidth"]
    print(
        f"buildtool {1e3 * times['buildtool']:.3f} ms, eager {1e3 * times['eager']:.3f} ms "
        f"({times['eager'] / times['buildtool']:.2f}x), error {error:.1e}; "
        f"{weights / times['buildtool'] / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
    )


if __name__ == "__main__":
    main()
