"""The routes: who may call them, how much they may send, and what happens when they leave."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from transformers.cli.serving.utils import build_response_parser

from kvpack.inference.endpoint import replies
from kvpack.inference.endpoint.answers import Answer
from kvpack.inference.endpoint.engines import Engine
from kvpack.inference.endpoint.fields import ChatFields, CompletionFields, Fields, Refusal, ResponseFields, parse
from kvpack.inference.endpoint.prompting import Prompter, tools_of
from kvpack.inference.loading import ModelSource
from kvpack.plumbing.text import quoted

#: A body may have the first many bytes, and the second for each token of the context.
BODY_BYTES, BODY_BYTES_PER_TOKEN = 2**20, 32
#: Without `max_tokens`. A model that continues plain text may never end it.
COMPLETION_TOKENS = 1024
#: After this many failures in a row, `/health` says so until a request succeeds.
MOST_FAILURES = 3


class Endpoint:
    """`defaults` is the checkpoint's generation config, and `labels` describe the cache in `/metrics`."""

    def __init__(
        self,
        engine: Engine,
        source: ModelSource,
        defaults: Any,
        names: Sequence[str],
        keys: Sequence[str],
        labels: dict[str, str],
    ) -> None:
        self._engine, self._source, self._defaults = engine, source, defaults
        self._names, self._keys, self._labels = names, keys, labels
        self._prompter, self._started = Prompter(source, engine.context), int(time.time())
        self._running: set[asyncio.Task[None]] = set()
        self._totals, self._failures = Counter[str](), 0
        routes = [
            Route("/v1/completions", partial(self._answer, CompletionFields, replies.completion), methods=["POST"]),
            Route("/v1/chat/completions", partial(self._answer, ChatFields, replies.chat), methods=["POST"]),
            Route("/v1/responses", partial(self._answer, ResponseFields, replies.response), methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/metrics", self._metrics),
            Route("/health", self._health),
        ]
        refused: list[Any] = [Refusal, ClientDisconnect, 404, 405, Exception]
        self.app = Starlette(routes=routes, exception_handlers=dict.fromkeys(refused, _refuse))

    async def _answer(self, kind: type[Fields], reply: Callable[..., AsyncIterator[Any]], request: Request) -> Response:
        self._authorize(request)
        fields, prompt, parser = await asyncio.to_thread(self._prepare, kind, await self._body(request))
        if not self._engine.is_alive():
            raise Refusal(None, "The engine has stopped. Its log says why.", 503)
        room = self._engine.context - len(prompt)
        room = min(room, fields.max_tokens or (COMPLETION_TOKENS if kind is CompletionFields else room))
        answer = Answer(self._engine, fields, prompt, room, self._source.tokenizer, self._defaults, parser)
        self._running.add(watcher := asyncio.create_task(self._see_off(request, answer)))
        watcher.add_done_callback(self._running.discard)
        events = self._counted(answer, reply(answer, fields.model or self._names[0]))
        if fields.stream:
            return StreamingResponse(_stream(events, kind is ResponseFields), media_type="text/event-stream")
        async for body in events:  # noqa: B007
            pass
        return _json(body)

    def _authorize(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        known = (secrets.compare_digest(given, key.encode(errors="surrogateescape")) for key in self._keys)
        if self._keys and not (scheme.lower() == b"bearer" and any(known)):
            raise Refusal(None, "This server needs its API key as a bearer token.", 401, "invalid_api_key")

    async def _body(self, request: Request) -> bytes:
        """One that is too large is read to its end and dropped, or its client would see only a broken connection."""
        data, size, limit = bytearray(), 0, BODY_BYTES + BODY_BYTES_PER_TOKEN * self._engine.context
        async for piece in request.stream():
            if (size := size + len(piece)) <= limit:
                data += piece
        if size > limit:
            message = f"The body has {size:,} bytes, and the limit for this context is {limit:,}."
            raise Refusal(None, message, 413, "context_length_exceeded")
        return bytes(data)

    def _prepare(self, kind: type[Fields], data: bytes) -> tuple[Fields, list[int], Any]:
        fields, source = parse(kind, data), self._source
        self._check_name(fields.model or self._names[0], 400)
        prompt = self._prompter.tokens(fields)
        if kind is CompletionFields:
            return fields, prompt, None
        return fields, prompt, build_response_parser(source.tokenizer, source.config, prompt, tools_of(fields) or None)

    def _check_name(self, name: str, status: int) -> None:
        if name not in self._names and name.removesuffix(f"@{self._source.revision or 'main'}") not in self._names:
            raise Refusal("model", f"This is {quoted(self._names[0])}, not {quoted(name)}.", status, "model_not_found")

    async def _see_off(self, request: Request, answer: Answer) -> None:
        """The server also reports a disconnection once the reply is complete."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            answer.abandon()

    async def _counted(self, answer: Answer, events: AsyncIterator[Any]) -> AsyncIterator[Any]:
        try:
            async for event in events:
                yield event
            self._failures = 0
        except Refusal as refusal:
            self._failures += refusal.status >= 500
            raise
        finally:
            cached = answer.job.cached or 0
            self._totals.update(requests=1, prompt_tokens=len(answer.job.prompt), generated_tokens=len(answer.tokens))
            self._totals.update(cache_hits=int(cached > 0), cache_hit_tokens=cached)

    async def _models(self, request: Request) -> Response:
        self._authorize(request)
        facts = {"object": "model", "created": self._started, "owned_by": "kvpack"}
        facts["max_model_len"] = self._engine.context
        if name := request.path_params.get("name"):
            self._check_name(name, 404)
            return _json(facts | {"id": name})
        return _json({"object": "list", "data": [facts | {"id": name} for name in self._names]})

    async def _metrics(self, request: Request) -> Response:
        self._authorize(request)
        labels = ",".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in self._labels.items())
        lines = ["# TYPE kvpack_cache_info gauge", f"kvpack_cache_info{{{labels}}} 1"]
        figures = {f"cache_{name}": value for name, value in self._engine.held()._asdict().items()}
        figures["requests_running"] = len(self._running)
        for name in ("requests", "prompt_tokens", "generated_tokens", "cache_hits", "cache_hit_tokens"):
            figures[f"{name}_total"] = self._totals[name]
        for name, value in figures.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            lines += [f"# TYPE kvpack_{name} {kind}", f"kvpack_{name} {value}"]
        return PlainTextResponse("\n".join(lines) + "\n")

    async def _health(self, request: Request) -> Response:
        if self._engine.is_alive() and self._failures < MOST_FAILURES:
            return _json({"status": "ok"})
        return _json({"status": "unhealthy"}, 503)


async def _stream(events: AsyncIterator[Any], is_named: bool) -> AsyncIterator[str]:
    """The Responses API names its events, and has no closing one."""
    try:
        async for event in events:
            if not isinstance(event, replies.Whole):
                yield (f"event: {event['type']}\n" if is_named else "") + f"data: {json.dumps(event)}\n\n"
    except Refusal as refusal:
        yield f"data: {json.dumps(refusal.body())}\n\n"
    if not is_named:
        yield "data: [DONE]\n\n"


def _json(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, Refusal):
        status = getattr(error, "status_code", 500)
        error = Refusal(None, getattr(error, "detail", "The server failed. Its log says why."), status)
    return _json(error.body(), error.status)
