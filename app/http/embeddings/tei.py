"""The routes of text-embeddings-inference (TEI). Each takes an optional `model`, which TEI has no use for."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field

from app.config import EmbedderConfig, RerankerConfig
from app.errors import InvalidRequest, ModelNotFound, ModelUnavailable
from app.gateway.gateway import Gateway
from app.http.embeddings.fields import EmbeddingFields, EncoderFields, RankingFields, ScoringFields
from app.http.embeddings.models import resolve_or_first
from app.http.embeddings.rerank import RerankingRequest, rerank
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import SparseEmbedRequest, Target
from app.protocol.fields import ShortString
from app.protocol.headers import encoder_headers
from app.protocol.objects import (
    NonEmptyList,
    RequestObject,
    TokenIds,
    WithKey,
    WithoutKey,
    as_batch,
    by_key,
    unsupported,
)

router = APIRouter(tags=["text-embeddings-inference"])
_MAX_PREDICT_INPUTS = 2048
_TEI_VERSION = "1.8.0"  # the version of its API that we follow

TextOrPair = Annotated[NonEmptyList[str], Field(max_length=2)]


class TeiEmbedRequest(EmbeddingFields):
    """A request to embed one or more inputs, each a text or a list of token ids."""

    inputs: str | NonEmptyList[str] | TokenIds | NonEmptyList[TokenIds]


class TeiSparseRequest(EncoderFields):
    """A request for the sparse embeddings of one or more inputs."""

    unsupported_keys = EncoderFields.unsupported_keys | unsupported(
        "a sparse vector is neither normalised nor shortened", normalize=[False], dimensions=[]
    )

    inputs: str | NonEmptyList[str] | TokenIds | NonEmptyList[TokenIds]
    prompt_name: ShortString | None = None

    def to_request(self, target: Target) -> SparseEmbedRequest:
        return SparseEmbedRequest(
            target, as_batch(self.inputs), prompt_name=self.prompt_name, **self._truncation()
        )


class TeiSentences(RequestObject):
    """A sentence, and those to compare with it."""

    source_sentence: str
    sentences: NonEmptyList[str]


class TeiSimilarityRequest(EmbeddingFields):
    """A request for the cosine similarity of sentences to one sentence."""

    inputs: TeiSentences


class TeiRerankRequest(RankingFields):
    """A request to rank texts by their relevance to a query."""

    texts: NonEmptyList[str]


class TeiPredictRequest(ScoringFields):
    """A request for the labels of a text, the score of a pair of texts, or either for each of a batch."""

    inputs: str | TextOrPair | Annotated[NonEmptyList[TextOrPair], Field(max_length=_MAX_PREDICT_INPUTS)]


async def embed(body: TeiEmbedRequest, gateway: Gateway, pinned: str | None) -> Json:
    """Answer TEI's form of `/embed`, a route that `vectors` owns."""
    target = await resolve_or_first(gateway, "embedder", body.model, pinned)
    result = await gateway.call(body.to_request(target, as_batch(body.inputs)))
    return Json(result.vectors.tolist(), headers=encoder_headers(result))


async def similarity(body: TeiSimilarityRequest, gateway: Gateway, pinned: str | None) -> Json:
    """Answer TEI's form of `/similarity`, a route that `vectors` owns."""
    target = await resolve_or_first(gateway, "embedder", body.model, pinned)
    texts = [body.inputs.source_sentence, *body.inputs.sentences]
    result = await gateway.call(replace(body.to_request(target, texts), normalize=True))
    cosines = (result.vectors[1:] @ result.vectors[0]).clip(-1, 1)
    return Json(cosines.tolist(), headers=encoder_headers(result))


@router.post("/rerank")
async def rerank_texts(
    body: Annotated[WithKey[RerankingRequest] | WithoutKey[TeiRerankRequest], by_key("documents")],
    gateway: GatewayDep,
    pinned: FingerprintHeader = None,
) -> Json:
    """Score each text against the query, best first. With `documents`, it is `/v1/rerank`, as in vLLM."""
    if isinstance(body, RerankingRequest):
        return await rerank(body, gateway, pinned)
    target = await resolve_or_first(gateway, "reranker", body.model, pinned)
    result = await gateway.call(body.to_request(target, body.query, body.texts))
    scores = body.scores(result, as_probabilities=True)
    ranks = [
        {"index": index, "score": scores[index]}
        | ({"text": body.texts[index]} if body.return_documents else {})
        for index in body.best(result)
    ]
    return Json(ranks, headers=encoder_headers(result))


@router.post("/predict")
async def predict(body: TeiPredictRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Return a classifier's labels and scores for each text or each pair of texts, best first."""
    inputs: list[Any] = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = not isinstance(inputs[0], str)
    batch: list[list[str]] = inputs if is_batch else [inputs]
    if len(set(map(len, batch))) > 1:
        raise InvalidRequest("'inputs' mixes single texts and pairs. Send them in two requests.", "inputs")
    is_pair = len(batch[0]) == 2
    usual, other = ("reranker", "router") if is_pair else ("router", "reranker")
    kind = usual if gateway.first_of_kind(usual) or not gateway.first_of_kind(other) else other
    target = await resolve_or_first(gateway, kind, body.model, pinned)
    if is_pair:
        result = await gateway.call(
            body.to_pairs_request(target, [(first, second) for first, second in batch])
        )
    else:
        result = await gateway.call(body.to_classify_request(target, [text for [text] in batch]))
    if (scores := result.logits if body.wants_logits else result.probs) is None:
        message = "A router that was fitted to examples gives only probabilities. Leave 'raw_scores' out."
        raise InvalidRequest(message, "raw_scores")
    predictions = [
        [{"score": float(row[i]), "label": result.labels[i]} for i in (-row).argsort(kind="stable")]
        for row in scores
    ]
    return Json(predictions if is_batch else predictions[0], headers=encoder_headers(result))


@router.post("/embed_sparse")
async def embed_sparse(body: TeiSparseRequest, gateway: GatewayDep, pinned: FingerprintHeader = None) -> Json:
    """Return SPLADE's weight for each token of the vocabulary that has one, for each input."""
    target = await resolve_or_first(gateway, "embedder", body.model, pinned, sparse=True)
    result = await gateway.call(body.to_request(target))
    vectors = [
        [
            {"index": index, "value": value}
            for index, value in zip(indices.tolist(), values.tolist(), strict=True)
        ]
        for indices, values in zip(result.indices, result.values, strict=True)
    ]
    return Json(vectors, headers=encoder_headers(result))


@router.get("/info")
async def info(gateway: GatewayDep, model: str | None = None) -> Json:
    """Describe an encoder: the one that `model` names, or else the first embedder, reranker or router."""
    first = filter(None, map(gateway.first_of_kind, ("embedder", "reranker", "router")))
    if (name := model or next(first, None)) is None:
        raise ModelNotFound("This server has no embedder, reranker or router.", "model")
    served = gateway.describe(target := (await gateway.resolve(Target(name))).model)
    name, config = served.owner, served.config
    if config.role == "generator":
        raise InvalidRequest(f"Model '{name}' is a generator. /v1/models describes it.", "model")
    if target != name or not config.source:
        raise InvalidRequest(f"Model '{target}' has no weights of its own. /v1/models describes it.", "model")
    if served.info is None:
        raise ModelUnavailable(f"Model '{name}' has not been loaded yet.")
    labels = served.info.labels or ("LABEL_0",)
    classifier = {"id2label": dict(enumerate(labels)), "label2id": {x: i for i, x in enumerate(labels)}}
    model_types = {
        "embedder": {"embedding": {"pooling": served.info.pooling}},
        "reranker": {"reranker" if len(labels) == 1 else "classifier": classifier},
    }
    max_inputs, truncates = _MAX_PREDICT_INPUTS, False
    if isinstance(config, EmbedderConfig | RerankerConfig):
        max_inputs, truncates = config.max_inputs, config.truncate
    return Json(
        {
            "model_id": config.source,
            "model_sha": served.info.fingerprint,
            "served_model_name": name,
            "model_dtype": served.info.dtype,
            "model_type": model_types.get(config.kind, {"classifier": classifier}),
            "max_concurrent_requests": served.slots,
            "max_input_length": served.info.max_length,
            "max_batch_tokens": max_inputs * served.info.max_length,
            "max_batch_requests": None,
            "max_client_batch_size": max_inputs,
            "auto_truncate": truncates,
            "tokenization_workers": 1,
            "version": _TEI_VERSION,
        }
    )
