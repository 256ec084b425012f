"""An embedder's and a reranker's model on ONNX Runtime. Neither needs torch once it is exported."""

from app.encoders.micro_batches import FloatArray, pad
from app.encoders.models.prompts import PoolingParams
from app.encoders.models.tokenizer import TokenizedPair
from app.encoders.onnx_graph import Inputs, OnnxGraph


def embed_on_onnx(graph: OnnxGraph, pad_id: int, sequences: list[list[int]], _: PoolingParams) -> FloatArray:
    """Return the embeddings of some sequences. The graph has the model's one way of pooling built in."""
    return graph.run(padded_sequences(sequences, pad_id))


def score_on_onnx(graph: OnnxGraph, pad_id: int, pairs: list[TokenizedPair]) -> FloatArray:
    """Return [pairs, 2]: each score, and its logit before the activation."""
    return graph.run(padded_pairs(pairs, pad_id))


def padded_sequences(sequences: list[list[int]], pad_id: int) -> Inputs:
    ids, mask = pad(sequences, pad_id)
    return {"ids": ids, "mask": mask}


def padded_pairs(pairs: list[TokenizedPair], pad_id: int) -> Inputs:
    type_ids, _ = pad([pair.type_ids for pair in pairs], pad_id=0)
    return {**padded_sequences([pair.ids for pair in pairs], pad_id), "type_ids": type_ids}
