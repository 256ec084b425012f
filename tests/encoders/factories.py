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


class Voice(torch.nn.Module):
    """A router's module. It reads the width, so padding beyond a turn's bucket would sway it."""

    def __init__(self, style="batched"):
        super().__init__()
        torch.manual_seed(0)
        self.style = style
        self.words = torch.nn.Embedding(30522, 4)
        self.head = torch.nn.Linear(4 + 4 + 1, 2)

    def forward(self, ids, mask, features):
        rows = (self.words(ids) * mask[..., None]).mean(1)
        if self.style == "single":
            return self.head(torch.cat([rows[0], rows[1], features[0]]))
        if self.style == "branching" and features.max() > 100:
            return -self.head(torch.cat([rows.reshape(-1, 8), features], dim=1))
        if self.style == "specialised":  # a loop over the rows needs a compilation for each shape
            rows = torch.stack([row * len(list(ids[0])) for row in rows])
        return self.head(torch.cat([rows.reshape(-1, 8), features], dim=1))
