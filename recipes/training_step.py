"""An image classifier with its loss."""

import timm
import torch


class Step(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.network = timm.create_model(name)

    def forward(self, images, labels):
        logits = self.network(images)
        return torch.nn.functional.cross_entropy(logits, labels), logits
