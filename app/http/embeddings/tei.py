"""The routes of text-embeddings-inference (TEI). Each takes an optional `model`, which TEI has no use for."""

from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import Field

from app.config import EmbedderConfig, RerankerConfig
from app.errors import InvalidRequest, ModelNotFound, ModelUnavailable
from app.gateway.gateway import Gateway
from app.http.embeddings.fields import EmbeddingFields, RankingFields, ScoringFields
from app.http.embeddings.models import resolve_or_first
from app.http.embeddings.rerank import RerankingRequest, rerank
from app.http.inputs import FingerprintHeader, GatewayDep
from app.http.replies import Json
from app.messages import Target
from app.protocol.headers import encoder_headers
from app.protocol.objects import (
    NonEmptyList,
    RequestObject,
    TokenIds,
    WithKey,
    WithoutKey,
    as_batch,
    by_key,
)

router = APIRouter(tags=["text-embeddings-inference"])
_MAX_PREDICT_INPUTS = 2048
_TEI_VERSION = "1.8.0"  # the version of its API that we follow

TextOrPair = Annotated[NonEmptyList[str], Field(max_length=2)]


class TeiEmbedRequest(EmbeddingFields):
    """A request to embed one or more inputs, each a text or a list of token ids."""

    inputs: str | NonEmptyList[str] | TokenIds | NonEmptyList[TokenIds]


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
    """Return a router's labels for each text, best first, or a reranker's score for each pair of texts."""
    inputs: list[Any] = [body.inputs] if isinstance(body.inputs, str) else body.inputs
    is_batch = not isinstance(inputs[0], str)
    batch: list[list[str]] = inputs if is_batch else [inputs]
    if len(set(map(len, batch))) > 1:
        raise InvalidRequest("'inputs' mixes single texts and pairs. Send them in two requests.", "inputs")
    is_pair = len(batch[0]) == 2
    target = await resolve_or_first(gateway, "reranker" if is_pair else "router", body.model, pinned)
    headers, predictions = await (_score_pairs if is_pair else _classify)(gateway, target, batch, body)
    return Json(predictions if is_batch else predictions[0], headers=headers)


@router.get("/info")
async def info(gateway: GatewayDep, model: str | None = None) -> Json:
    """Describe an encoder: the one that `model` names, or else the first embedder, reranker or router."""
    first = filter(None, map(gateway.first_of_kind, ("embedder", "reranker", "router")))
    if (name := model or next(first, None)) is None:
        raise ModelNotFound("This server has no embedder, reranker or router.", "model")
    served = gateway.describe((await gateway.resolve(Target(name))).model)
    name, config = served.owner, served.config
    if config.role == "generator":
        raise InvalidRequest(f"Model '{name}' is a generator. /v1/models describes it.", "model")
    if served.info is None:
        raise ModelUnavailable(f"Model '{name}' has not been loaded yet.")
    labels = served.info.labels or ("LABEL_0",)
    classifier = {"id2label": dict(enumerate(labels)), "label2id": {x: i for i, x in enumerate(labels)}}
    model_types = {
        "embedder": {"embedding": {"pooling": served.info.pooling}},
        "reranker": {"reranker": classifier},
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


Predictions = list[list[dict[str, Any]]]  # for each input, its labels with their scores


async def _classify(
    gateway: Gateway, target: Target, batch: list[list[str]], body: TeiPredictRequest
) -> tuple[dict[str, str], Predictions]:
    result = await gateway.call(body.to_classify_request(target, [text for [text] in batch]))
    if (scores := result.logits if body.wants_logits else result.probs) is None:
        message = "A router that was fitted to examples gives only probabilities. Leave 'raw_scores' out."
        raise InvalidRequest(message, "raw_scores")
    return encoder_headers(result), [
        [{"score": float(row[i]), "label": result.labels[i]} for i in (-row).argsort(kind="stable")]
        for row in scores
    ]


async def _score_pairs(
    gateway: Gateway, target: Target, batch: list[list[str]], body: TeiPredictRequest
) -> tuple[dict[str, str], Predictions]:
    """Score the pairs with one call for each run of them that shares a query."""
    results = []
    for query, pairs in groupby(batch, key=lambda pair: pair[0]):
        results.append(
            await gateway.call(body.to_request(target, query, [document for _, document in pairs]))
        )
        target = replace(target, fingerprint=results[0].fingerprint)  # all from the same weights
    scores = [score for result in results for score in body.scores(result, as_probabilities=True)]
    return encoder_headers(*results), [[{"score": score, "label": "LABEL_0"}] for score in scores]
