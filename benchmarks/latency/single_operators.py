"""Times single operators beside eager. On a GPU, eager is replayed in a CUDA graph where it can be captured.

python benchmarks/latency/single_operators.py [--device cuda] [--profile] [PATTERN ...]
"""

import argparse
import contextlib
import fnmatch
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from timing import measure, print_kernels, replayed
from torch import fft, linalg, nn
from torch.nn import functional
from torchvision import ops

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.modules import compile_module

from buildtool.loader import open_model


class Row(nn.Module):
    def __init__(self, function, *shapes, dtype="float32"):
        super().__init__()
        self.function, self.shapes, self.dtype = function, shapes, dtype

    def forward(self, x, y=None):
        return self.function(x) if y is None else self.function(x, y)


def boxes(x, size):
    return torch.cat([x[:, :2].abs(), x[:, :2].abs() + x[:, 2:].abs() + 0.1], 1) * size


def regions(x):
    return functional.pad(boxes(x, 12), (1, 0))


def spectrogram(x, size, hop):
    return torch.stft(x, size, hop, window=torch.hann_window(size, device=x.device), return_complex=True).abs()


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-1], device=a.device)


def nearest_rotation(a):
    u, _, vh = linalg.svd(a)
    return u @ vh


def resized(x, size, antialias):
    return functional.interpolate(x, size, mode="bilinear", antialias=antialias)


ROWS = {
    "lstm-200x1x256": Row(nn.LSTM(256, 256), [200, 1, 256]),
    "lstm-100x32x256": Row(nn.LSTM(256, 256), [100, 32, 256]),
    "lstm-1000x1x32": Row(nn.LSTM(32, 32), [1000, 1, 32]),
    "gru-200x1x256": Row(nn.GRU(256, 256), [200, 1, 256]),
    "stft-400": Row(partial(spectrogram, size=400, hop=160), [1, 480_000]),
    "stft-1024": Row(partial(spectrogram, size=1024, hop=256), [1, 220_500]),
    "rfft-65536": Row(lambda x: fft.irfft(fft.rfft(x) * 2), [4, 65536]),
    "fft2-512x768": Row(lambda x: fft.fft2(x).real, [1, 512, 768]),
    **{f"inv-{b}x{n}": Row(lambda a: linalg.inv(positive(a)), [b, n, n]) for b, n in ((4096, 3), (256, 16), (1, 64))},
    "cholesky-256x16": Row(lambda a: linalg.cholesky(positive(a)), [256, 16, 16]),
    "qr-256x16": Row(linalg.qr, [256, 16, 16]),
    **{f"svd-{b}x{n}": Row(nearest_rotation, [b, n, n]) for b, n in ((4096, 3), (1, 3), (64, 16))},
    **{f"eigh-{b}x{n}": Row(lambda a: linalg.eigvalsh(positive(a)), [b, n, n]) for b, n in ((4096, 3), (1, 32))},
    **{f"nms-{n}": Row(lambda x, y: ops.nms(boxes(x, 99), y, 0.5), [n, 4], [n]) for n in (300, 5000)},
    "roi_align-2": Row(lambda x, y: ops.roi_align(x, regions(y), 7, 1, 2), [1, 256, 50, 68], [200, 4]),
    "roi_align-adaptive": Row(lambda x, y: ops.roi_align(x, regions(y), 7), [1, 256, 50, 68], [200, 4]),
    "roi_pool": Row(lambda x, y: ops.roi_pool(x, regions(y), 7), [1, 256, 50, 68], [200, 4]),
    "deform_conv2d": Row(ops.DeformConv2d(64, 64, 3, padding=1), [1, 64, 56, 56], [1, 18, 56, 56]),
    "resize-bytes": Row(partial(resized, size=(224, 224), antialias=True), [1, 3, 720, 1280], dtype="uint8"),
    "resize-floats": Row(partial(resized, size=(224, 224), antialias=True), [1, 3, 720, 1280]),
    "multinomial": Row(lambda x: x.softmax(-1).multinomial(1), [8, 50_000]),
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--profile", action="store_true")
    options, ratios = parser.parse_args(), []
    for name in (name for name in ROWS if any(fnmatch.fnmatch(name, each) for each in options.patterns)):
        row = ROWS[name]
        inputs = {key: (row.dtype, shape) for key, shape in zip("xy", row.shapes, strict=False)}
        tensors = {
            key: torch.randn(shape).to(options.device, getattr(torch, kind)) for key, (kind, shape) in inputs.items()
        }
        with tempfile.TemporaryDirectory() as folder:
            compile_module(row, Path(folder), inputs, target=options.device, timed=True)
            model = open_model(Path(folder, "library.so"), Path(folder, "archive.safetensors"), "test")
            eager = partial(row.to(options.device), **tensors)
            with contextlib.suppress(RuntimeError):
                eager = replayed(eager) if options.device == "cuda" else eager
            ours, theirs = measure({"ours": partial(model, **tensors), "eager": eager}, options.device, 0.25).values()
            ratios.append(theirs / ours)
            print(f"{name:20} {ours * 1e3:9.3f} ms, eager {theirs * 1e3:9.3f} ms: {ratios[-1]:.2f}x", flush=True)
            if options.profile:
                print_kernels(model.entries["forward"], tensors)
    print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
