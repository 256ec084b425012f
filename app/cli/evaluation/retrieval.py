"""Scores embedders and rerankers on queries and their relevant documents: recall and nDCG."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from app.cli.evaluation.encoders import EncoderClient, EncoderScores, in_batches, read_rows
from app.errors import ConfigError

QUERY_COLUMNS = ("query", "question", "anchor")
POSITIVE_COLUMNS = ("positive", "positives", "pos", "document", "passage", "answer")
NEGATIVE_COLUMNS = ("negative", "negatives", "neg")
DEPTH = 10
MAX_RERANKED_PAIRS = 100_000


@dataclass
class Judgments:
    """The documents that are, and are not, relevant to one query."""

    positives: set[str] = field(default_factory=set)
    negatives: set[str] = field(default_factory=set)


def read_queries(
    path: Path, query: str | None, positive: str | None, limit: int | None
) -> dict[str, Judgments]:
    """Read a file's queries. The rows of one query are taken together."""
    queries = defaultdict[str, Judgments](Judgments)

    def parse(row: dict[str, Any]) -> None:
        positives, negatives = (_documents(row.get(key)) for key in ("positive", "negative"))
        if not (isinstance(row["query"], str) and row["query"] and positives):
            raise ValueError("needs a query and a relevant document.")
        queries[row["query"]].positives.update(positives)
        queries[row["query"]].negatives.update(negatives)

    columns = {
        "query": (query,) if query else QUERY_COLUMNS,
        "positive": (positive,) if positive else POSITIVE_COLUMNS,
    }
    read_rows(path, columns, {"negative": NEGATIVE_COLUMNS}, parse, limit)
    return dict(queries)


def choose_candidates(queries: dict[str, Judgments], has_reranker: bool) -> dict[str, list[str]]:
    """Return the documents to rank for each query: all in the file or, to spare a reranker, its own."""
    own = {query: sorted(each.positives | each.negatives) for query, each in queries.items()}
    if has_reranker and all(each.negatives for each in queries.values()):
        return own
    corpus = sorted({document for documents in own.values() for document in documents})
    if has_reranker and len(corpus) * len(queries) > MAX_RERANKED_PAIRS:
        raise ConfigError(
            f"A reranker would score more than {MAX_RERANKED_PAIRS:,} pairs. Give each query its own "
            "candidates in a column `negatives`, or use --limit."
        )
    return dict.fromkeys(queries, corpus)


def score_retriever(
    client: EncoderClient, queries: dict[str, Judgments], candidates: dict[str, list[str]]
) -> EncoderScores:
    scores = (_rerank if client.kind == "reranker" else _cosines)(client, candidates)
    discounts, rows = 1 / np.log2(np.arange(DEPTH) + 2), []
    for (query, judged), own in zip(queries.items(), scores, strict=True):
        ranked = [candidates[query][index] for index in np.argsort(-own, kind="stable")[:DEPTH]]
        hits, count = np.array([document in judged.positives for document in ranked]), len(judged.positives)
        ndcg = hits @ discounts[: len(hits)] / discounts[:count].sum()
        rows.append([hits[0] / count, hits.sum() / count, ndcg])
    means = (100 * np.mean(rows, axis=0)).tolist()
    metrics = dict(zip(["recall@1", f"recall@{DEPTH}", f"ndcg@{DEPTH}"], means, strict=True))
    return EncoderScores(client.name, client.fingerprint, metrics)


def _documents(value: Any) -> list[str]:
    documents = value if isinstance(value, list) else [value] if value else []
    if not all(isinstance(document, str) for document in documents):
        raise ValueError("has a document that is not a string.")
    return documents


def _cosines(client: EncoderClient, candidates: dict[str, list[str]]) -> Iterator[NDArray[Any]]:
    def embed(texts: list[str], prompt: str) -> NDArray[Any]:
        body = {"prompt_name": prompt, "encoding_format": "base64"}
        replies = (
            client.post("/v1/embeddings", body | {"input": each}) for each in in_batches(texts, client.name)
        )
        return np.stack(
            [
                np.frombuffer(base64.b64decode(each["embedding"]), "<f4")
                for reply in replies
                for each in reply["data"]
            ]
        )

    corpus = sorted(set().union(*{id(documents): documents for documents in candidates.values()}.values()))
    vectors, places = embed(corpus, "document"), {document: place for place, document in enumerate(corpus)}
    for query, documents in zip(embed(list(candidates), "query"), candidates.values(), strict=True):
        yield (vectors if documents == corpus else vectors[[places[each] for each in documents]]) @ query


def _rerank(client: EncoderClient, candidates: dict[str, list[str]]) -> Iterator[NDArray[Any]]:
    pairs = [[query, document] for query, documents in candidates.items() for document in documents]
    replies = (
        client.post("/predict", {"inputs": batch, "raw_scores": True})
        for batch in in_batches(pairs, client.name)
    )
    predictions = [labels for reply in replies for labels in reply]
    if len(predictions[0]) > 1:
        raise ConfigError(
            f"'{client.name}' gives {len(predictions[0])} scores a pair, so it cannot rank documents."
        )
    scores = np.array([labels[0]["score"] for labels in predictions])
    return iter(np.split(scores, np.cumsum(list(map(len, candidates.values())))[:-1]))
