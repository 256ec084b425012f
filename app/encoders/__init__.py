"""The models that answer in one forward pass: the embedder, the reranker and the router's classifier."""

from app.encoders import telemetry as telemetry
