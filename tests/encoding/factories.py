"""Modules as a user would write them."""

import torch


class Bag(torch.nn.Module):
    def __init__(self, returns="tokens", vocabulary=30522, positions=512):
        super().__init__()
        self.returns = returns
        self.words = torch.nn.Embedding(vocabulary, 4)
        self.head = torch.nn.Linear(4, 4)
        self.register_buffer("places", torch.linspace(0, 1, positions)[:, None], persistent=False)

    def forward(self, ids, mask):
        if (ids == 666).any():
            raise ValueError("an unlucky token")
        tokens = self.head(self.words(ids)) + self.places[torch.arange(ids.shape[1])]
        return {"tokens": tokens, "unmasked": tokens.mean(1), "tuple": (tokens,), "flat": tokens.flatten()}[
            self.returns
        ]
