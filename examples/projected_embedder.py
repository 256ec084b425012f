"""A custom embedder: a pretrained encoder with a head of one's own. projected_embedder.yaml serves it."""

import torch
from transformers import AutoModel


class ProjectedEmbedder(torch.nn.Module):
    """Mean pooling, then a projection to fewer dimensions.

    The head starts as a random orthogonal projection, which roughly keeps cosines. It differs on every start,
    so its weights, trained or not, belong in a checkpoint.
    """

    def __init__(self, backbone: str, dim: int) -> None:
        super().__init__()
        self.backbone = AutoModel.from_pretrained(backbone)
        self.head = torch.nn.Linear(self.backbone.config.hidden_size, dim, bias=False)
        torch.nn.init.orthogonal_(self.head.weight)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        tokens = self.backbone(input_ids=ids, attention_mask=mask).last_hidden_state  # [rows, tokens, hidden]
        mean = (tokens * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        return self.head(mean)  # [rows, dim]


def build(dim: int, backbone: str = "sentence-transformers/all-MiniLM-L6-v2") -> torch.nn.Module:
    return ProjectedEmbedder(backbone, dim)
