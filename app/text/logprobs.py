"""Log-probabilities as the model gives them: before bias, penalties, temperature and grammar."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from app.engine.sampler import LogitsRow, check_finite
from app.messages import Logprob


@dataclass(frozen=True)
class Scorer:
    spellings: Sequence[bytes]  # by token
    alternatives: int

    def score(self, token: int, logits: LogitsRow | None) -> Logprob:
        if logits is None:
            return Logprob(self.spellings[token], None)
        check_finite(logits)
        shifted = logits - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        count = min(self.alternatives, len(logits))
        best = sorted(np.argpartition(logprobs, -count)[-count:] if count else [], key=lambda i: -logprobs[i])
        top = tuple(Logprob(self.spellings[i], float(logprobs[i])) for i in best)
        return Logprob(self.spellings[token], float(logprobs[token]), top)
