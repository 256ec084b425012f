"""Where the Triton kernels run in tests: on a GPU if there is one, and else in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton is only built for Linux")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")  # not in the interpreter
