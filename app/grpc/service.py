"""The methods of LocalAI's `backend.Backend` service."""

import time
from functools import partial

from app.admin.status import Status
from app.errors import InvalidRequest, LoadError, ModelNotFound
from app.gateway.gateway import Gateway
from app.grpc import backend_pb2 as pb
from app.grpc.calls import Call, Method
from app.grpc.replies import ReplyWriter
from app.grpc.requests import embedding_inputs, generate_request, prompt_of, proto_field_names
from app.grpc.selection import ModelSelector, names
from app.grpc.wire import unknown_fields
from app.messages import EmbedRequest, RerankRequest, Target
from app.protocol.headers import encoder_headers, model_headers

_MAX_OPTIONS_IN_RESULT = 128


class BackendService:
    """Answers each method with a call of the gateway."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._selector = gateway, ModelSelector(gateway)
        self.methods: dict[str, Method] = {
            "Health": self.health,
            "LoadModel": self.load_model,
            "Free": self.free,
            "Status": self.status,
            "Predict": partial(self.predict, stream=False),
            "PredictStream": partial(self.predict, stream=True),
            "TokenizeString": self.tokenize,
            "Embedding": self.embed,
            "Rerank": self.rerank,
        }

    async def health(self, _: pb.HealthMessage, call: Call) -> pb.Reply:
        return pb.Reply(message=b"OK")

    async def load_model(self, options: pb.ModelOptions, call: Call) -> pb.Result:
        """Select a model by name. As in LocalAI's own backends, a bad choice is a result, not a status."""
        name = options.Model or call.metadata.get("model", "")
        if options.LoraAdapter or options.LoraAdapters:
            message = "This server loads no adapter from a path. Serve it, and give its name as 'Model'."
            return pb.Result(success=False, message=message)
        try:
            await self._selector.load(name, by_localai=bool(options.ModelFile))
        except (ModelNotFound, LoadError) as error:
            return pb.Result(success=False, message=error.message)
        given = [field.name for field, _ in options.ListFields() if field.name != "Model"]
        passed_over = ", ".join([*given, *unknown_fields(options)][:_MAX_OPTIONS_IN_RESULT])
        note = f" The server's config decides these, so they were passed over: {passed_over}."
        return pb.Result(success=True, message=f"Selected '{name}'.{note if passed_over else ''}")

    async def free(self, _: pb.HealthMessage, call: Call) -> pb.Result:
        left = await self._selector.free(call.metadata.get("model") or None)
        message = f"Still selected: {names(left.models)}." if left.models else "No model is selected."
        if left.ref_count:
            message += f" Loads that have not been freed: {left.ref_count}."
        return pb.Result(success=True, message=message)

    async def status(self, _: pb.HealthMessage, call: Call) -> pb.StatusResponse:
        """Give the state of the model that the call names, or else of the last one that was loaded."""
        if not (name := call.metadata.get("model")):
            if not (models := (await self._selector.selection()).models):
                return pb.StatusResponse(state=pb.StatusResponse.UNINITIALIZED)
            name = models[-1].name
        activity = Status(self._gateway).activity((await self._gateway.resolve(Target(name))).model)
        return pb.StatusResponse(state=activity.upper())

    async def predict(self, options: pb.PredictOptions, call: Call, stream: bool) -> None:
        arrival, name = time.monotonic(), await self._choose("generator", options, call)
        with proto_field_names():
            request = generate_request(options, name, call.fingerprint, stream)
            async with self._gateway.generate(request) as generation:
                await ReplyWriter(generation, call, arrival).write()

    async def tokenize(self, options: pb.PredictOptions, call: Call) -> pb.TokenizationResponse:
        target = await self._resolve("generator", options, call)
        with proto_field_names():
            tokens = await self._gateway.tokenize(target, prompt_of(options, target.model))
        fingerprint = call.fingerprint or self._gateway.describe(target.model).fingerprint
        await call.send_headers(target, model_headers(fingerprint))
        return pb.TokenizationResponse(length=len(tokens), tokens=tokens)

    async def embed(self, options: pb.PredictOptions, call: Call) -> pb.EmbeddingResult:
        target = await self._resolve("embedder", options, call)
        result = await self._gateway.call(EmbedRequest(target, embedding_inputs(options)))
        await call.send_headers(target, encoder_headers(result))
        [vector] = result.vectors.tolist()
        return pb.EmbeddingResult(
            embeddings=vector,
            tokens=1,
            dim=len(vector),
            prompt_tokens=result.tokens,
            layout=pb.EMBEDDING_LAYOUT_FINAL,
        )

    async def rerank(self, request: pb.RerankRequest, call: Call) -> pb.RerankResult:
        target, texts = await self._resolve("reranker", request, call), list(request.documents)
        if not texts:
            raise InvalidRequest("'documents' is empty.")
        if request.top_n < 0:
            raise InvalidRequest("'top_n' cannot be negative. 0 returns all documents.")
        result = await self._gateway.call(RerankRequest(target, request.query, texts))
        await call.send_headers(target, encoder_headers(result))
        best = (-result.scores).argsort(kind="stable")[: request.top_n or None].tolist()
        return pb.RerankResult(
            usage=pb.Usage(total_tokens=result.tokens, prompt_tokens=result.tokens),
            results=[
                pb.DocumentResult(index=i, text=texts[i], relevance_score=result.scores[i]) for i in best
            ],
        )

    async def _resolve(self, kind: str, request: pb.PredictOptions | pb.RerankRequest, call: Call) -> Target:
        return await self._gateway.resolve(Target(await self._choose(kind, request, call), call.fingerprint))

    async def _choose(self, kind: str, request: pb.PredictOptions | pb.RerankRequest, call: Call) -> str:
        """Return the name that a call is for. It may give one in gRPC's metadata or in the request's own."""
        named = call.metadata.get("model")
        if isinstance(request, pb.PredictOptions):
            call.identify(request.CorrelationId)
            if named and (request.Metadata.get("model") or named) != named:
                raise InvalidRequest(
                    "The call's metadata and the request's 'Metadata' name different models."
                )
            named = named or request.Metadata.get("model")
        return await self._selector.choose(kind, named, request.ModelIdentity)
