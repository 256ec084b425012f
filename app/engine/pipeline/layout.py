"""Which layers of a model each stage gets."""

from itertools import pairwise

from transformers import PreTrainedConfig

from app.config import StageConfig
from app.errors import LoadError
from app.models.llama import ARCHITECTURES, is_llama_shaped


def split_layers(model: PreTrainedConfig, stages: list[StageConfig]) -> list[range]:
    if not is_llama_shaped(model):
        raise LoadError(
            f"`pipeline_stages` cannot split this '{model.model_type}' model. It takes those that the native "
            f"decoder runs: {', '.join(ARCHITECTURES)}, with SiLU and fixed rotary frequencies."
        )
    total: int = model.num_hidden_layers
    if given := [stage.span for stage in stages if stage.span]:
        if given[-1].stop != total:
            raise LoadError(
                f"`pipeline_stages` ends at layer {given[-1][-1]}, but this model's last is {total - 1}."
            )
        return given
    if len(stages) > total:
        raise LoadError(f"`pipeline_stages` has {len(stages)} stages, and this model only {total} layers.")
    cuts = [total * index // len(stages) for index in range(len(stages) + 1)]
    return [range(first, end) for first, end in pairwise(cuts)]
