"""A ranking model: bags of sparse features and dense ones, through wide linear layers."""

import torch
from torch import nn


class Ranker(nn.Module):
    def __init__(self, tables=24, rows=10_000, embedding=128, dense=256, wide=4096):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, embedding, mode="sum") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(dense, 4 * embedding), nn.ReLU())
        joined = (tables + 4) * embedding
        self.top = nn.Sequential(
            *(nn.LayerNorm(joined), nn.Linear(joined, wide), nn.ReLU(), nn.Linear(wide, wide), nn.ReLU()),
            *(nn.Linear(wide, embedding), nn.ReLU(), nn.Linear(embedding, 4)),
        )

    def forward(self, dense, sparse):
        pooled = [bag(sparse[:, number]) for number, bag in enumerate(self.bags)]
        return self.top(torch.cat([self.bottom(dense), *pooled], 1))
