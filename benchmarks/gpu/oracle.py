"""The same checkpoint and adapters in transformers and PEFT."""

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.gpu.driver import Answer, Request
from benchmarks.gpu.results import Outputs
from benchmarks.gpu.weights import Decoder

NO_ADAPTER = "__base__"  # as PEFT spells it


class Oracle:
    def __init__(self, model: Decoder, adapters: list[str], dtype: torch.dtype) -> None:
        self._device = device = model.setting.device
        base = AutoModelForCausalLM.from_pretrained(
            model.folder, dtype=dtype, device_map=device, use_kernels=False
        )
        # PEFT would otherwise widen adapters to float32, which is slower and would flatter us.
        options = {"autocast_adapter_dtype": False, "low_cpu_mem_usage": True, "torch_device": device.type}
        first, *others = adapters
        self._model = PeftModel.from_pretrained(base, str(model.adapter(first)), first, **options)
        for name in others:
            self._model.load_adapter(str(model.adapter(name)), name, **options)
        self._model.eval()

    @torch.inference_mode()
    def logits(self, answer: Answer, adapter: str | None) -> Outputs:
        """What each of the answer's tokens is chosen from, in one pass with no KV cache."""
        output = self._model(
            input_ids=torch.tensor([answer.request.prompt + answer.tokens[:-1]], device=self._device),
            adapter_names=[adapter or NO_ADAPTER],
            logits_to_keep=len(answer.tokens),
            use_cache=False,
        )
        return np.asarray(output.logits[0].float().cpu())

    @torch.inference_mode()
    def generate(self, requests: list[Request]) -> None:
        """One mixed-adapter batch. The prompts have one length, and so have the answers."""
        prompts = torch.tensor([request.prompt for request in requests], device=self._device)
        self._model.generate(
            input_ids=prompts,
            attention_mask=torch.ones_like(prompts),
            adapter_names=[request.adapter or NO_ADAPTER for request in requests],
            do_sample=False,
            max_new_tokens=requests[0].length,
            eos_token_id=None,
            pad_token_id=0,
        )
