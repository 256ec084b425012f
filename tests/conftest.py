import os

import torch

# Triton reads this as it is imported, which transformers already does.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
