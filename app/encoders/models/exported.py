"""An embedder's and a reranker's model on ONNX Runtime. Neither needs torch once it is exported."""

from dataclasses import dataclass

from app.encoders.micro_batches import FloatArray, pad
from app.encoders.models.prompts import PoolingParams
from app.encoders.models.tokenizer import TokenizedPair
from app.encoders.onnx_graph import Inputs, OnnxGraph


@dataclass(frozen=True)
class OnnxEmbeddings:
    """Returns the embeddings of some sequences. The graph has the model's one way of pooling built in."""

    graph: OnnxGraph
    pad_id: int

    def __call__(self, sequences: list[list[int]], pooling: PoolingParams) -> FloatArray:
        return self.graph.run(padded_sequences(sequences, self.pad_id))


@dataclass(frozen=True)
class OnnxScores:
    """Returns [pairs, 2]: each score, and its logit before the activation."""

    graph: OnnxGraph
    pad_id: int

    def __call__(self, pairs: list[TokenizedPair]) -> FloatArray:
        return self.graph.run(padded_pairs(pairs, self.pad_id))


def padded_sequences(sequences: list[list[int]], pad_id: int) -> Inputs:
    ids, mask = pad(sequences, pad_id)
    return {"ids": ids, "mask": mask}


def padded_pairs(pairs: list[TokenizedPair], pad_id: int) -> Inputs:
    type_ids, _ = pad([pair.type_ids for pair in pairs], pad_id=0)
    return {**padded_sequences([pair.ids for pair in pairs], pad_id), "type_ids": type_ids}
