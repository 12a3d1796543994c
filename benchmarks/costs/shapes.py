"""Products of many shapes, as transformers and convolutional networks have them."""

import torch
from torch import nn

LINEARS = [(rows, *sides) for rows in (16, 128, 600) for sides in ((384, 1536), (768, 768), (2048, 512), (256, 4000))]
LINEARS += [(197, 768, 2304), (128, 3072, 768), (2000, 128, 384), (64, 4096, 1024), (1024, 512, 512), (40, 1024, 3000)]
CONVOLUTIONS = [(56, 64, 256, 1), (56, 256, 64, 1), (28, 128, 512, 1), (28, 512, 128, 1), (14, 1024, 256, 1)]
CONVOLUTIONS += [(7, 512, 2048, 1), (7, 2048, 512, 1), (56, 64, 64, 3), (28, 128, 128, 3), (14, 256, 256, 3)]
CONVOLUTIONS += [(7, 512, 512, 3), (112, 16, 32, 3)]


class Shapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(depth, columns) for _, depth, columns in LINEARS)
        self.convolutions = nn.ModuleList(nn.Conv2d(*sizes, padding="same") for _, *sizes in CONVOLUTIONS)

    def forward(self, x):
        def filled(*shape):
            return x[: torch.Size(shape).numel()].view(shape).sin()

        results = [layer(filled(rows, depth)) for layer, (rows, depth, _) in zip(self.linears, LINEARS, strict=True)]
        for layer, (side, channels, _, _) in zip(self.convolutions, CONVOLUTIONS, strict=True):
            results.append(layer(filled(1, channels, side, side)))
        return results
