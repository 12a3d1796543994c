"""Complex tensors and Fourier transforms."""

import pytest
import torch
from compiler.harness import eager, error
from support.modules import compile_module
from torch import nn

from buildtool.errors import CompileError
from operators.checking import Function, built, check, randn


def reals(*results):
    return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]


def test_complex_arithmetic(target):
    def arithmetic(x, y):
        z, w = torch.view_as_complex(x), torch.polar(y.abs() + 0.1, y * 3)
        written = torch.zeros(4, 6, dtype=torch.complex64)
        written[1:, :5] = z * w.conj()
        written.imag[0] += 2
        written[:, 2] *= 1 - 2j
        mixed = torch.where(y > 0, z / w, y) + torch.cat([z[:, 1:].exp(), y[:, :1]], 1).sqrt() ** 1.5
        return reals(written, mixed, z.mH @ w, z.abs(), z.conj().imag, (z + 2j).angle().sum(), z[y > 0].log())

    check(arithmetic, [randn(3, 5, 2), randn(3, 5)], target=target)


@pytest.mark.parametrize(
    ("length", "where"),
    [(400, "cpu"), (1031, "cpu"), (9450, "cpu"), *((length, "sm_90") for length in (7, 64, 400, 4608))],
)
def test_each_way_to_transform(length, where):
    def transforms(x):
        half, whole = torch.fft.rfft(x, norm="ortho"), torch.fft.ifft2(torch.complex(x, x.flip(1)))
        return reals(half, whole, torch.fft.irfft(half * 1j + 1, length))

    with built(transforms, [x := randn(3, length)], where) as library:
        for found, expected in zip(library(x), eager(Function(transforms), x), strict=True):
            assert error(found, expected) < 2e-6


@pytest.mark.parametrize("shape", [(2, 1155, 3), (60, 54)])
def test_a_transform_down_the_columns(shape, target):
    def transform(x, y):
        return reals(torch.fft.fft(torch.complex(x, y), dim=-2))

    with built(transform, inputs := [randn(*shape), randn(*shape) ** 2], target) as library:
        assert error(library(*inputs)[0], eager(Function(transform), *inputs)[0]) < 2e-6


@pytest.mark.parametrize("most", [40, 1500])
def test_a_dynamic_length(tmp_path, most):
    model = Function(
        lambda x: (torch.fft.fftn(x, dim=(1, 2)).real, torch.fft.irfft(torch.fft.rfft(x, dim=1) * 2, x.shape[1], 1))
    )
    model.forward = lambda x: model.function(x)
    compile_module(model, tmp_path, {"x": ("float32", [2, "n", 6])}, {"n": (4, most)}).assert_matches_eager()


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(64))
        self.gate, self.turn = nn.Linear(33, 33), nn.Parameter(torch.randn(33, 1, dtype=torch.complex64))

    def forward(self, x):
        spectrum = torch.stft(x, 64, 16, window=self.window, return_complex=True)
        kept = spectrum * self.gate(spectrum.abs().mT).sigmoid().mT * self.turn
        return torch.istft(kept, 64, 16, window=self.window), spectrum.abs()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_waveform_of_any_length_goes_there_and_back(tmp_path, precision):
    torch.manual_seed(0)
    inputs, dims = {"x": ("float32", ["batch", "samples"])}, {"batch": 3, "samples": (64, 4000)}
    verdict = compile_module(Denoiser(), tmp_path, inputs, dims, precision=precision).assert_matches_eager()
    assert verdict["outputs"][1]["error"] < 1e-6, "the transform is not a layer to quantise"


def test_a_complex_output_is_refused_with_advice(tmp_path):
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x)

    with pytest.raises(CompileError, match=r"is complex.*view_as_real"):
        compile_module(Spectrum(), tmp_path, {"x": ("float32", [8])})
