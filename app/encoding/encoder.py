"""What the embedder and the classifier need of a torch model."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from app.encoding.checkpoints import position_limit, refuse_wrong_tokenizer
from app.encoding.passes import Ids, Rows, Vectors, pad


class Encoder(torch.nn.Module):
    """A subclass's `forward` takes right-padded ids and their mask, and gives a vector for each row."""

    prompt = ""  # goes before every text

    def __init__(self, transformer: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        refuse_wrong_tokenizer(tokenizer, transformer)
        self.transformer = transformer
        self.tokenizer = tokenizer
        self.pad_id: int = tokenizer.pad_token_id or 0
        self.max_length: int = min(filter(None, [tokenizer.model_max_length, position_limit(transformer)]))

    def detach_from_files(self) -> None:
        """Weights load as maps of their files, and would change under a replica if those were overwritten."""
        for weight in self.parameters():
            weight.data = weight.data.clone()

    @torch.inference_mode()
    def run(self, ids: Ids, mask: Ids) -> Vectors:
        device = self.transformer.device
        vectors: torch.Tensor = self(torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device))
        return vectors.float().cpu().numpy()

    def run_padded(self, rows: Rows) -> Vectors:
        return self.run(*pad(rows, max(map(len, rows)), self.pad_id))
