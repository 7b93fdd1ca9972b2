"""An answer in the shapes of OpenAI's three routes. Each yields the events of its stream, and last its `Whole`."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from itertools import count
from typing import Any

from kvpack.inference.endpoint.answers import Answer

Json = dict[str, Any]


class Whole(dict[str, Any]):
    """The body of a reply that is not streamed."""


async def completion(answer: Answer, model: str) -> AsyncIterator[Json]:
    head, text = _head(answer, model, "cmpl", "text_completion"), ""
    async for _, piece in answer.pieces():
        text += piece
        yield head | _choice(text=piece)
    yield head | _choice(answer.finish_reason, text="")
    if answer.fields.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(answer)}
    yield Whole(head | _choice(answer.finish_reason, text=text), usage=_usage(answer))


async def chat(answer: Answer, model: str) -> AsyncIterator[Json]:
    head = _head(answer, model, "chatcmpl", "chat.completion.chunk")
    message: Json = {"role": "assistant", "content": ""}
    yield head | _choice(delta=dict(message))
    async for kind, piece in answer.pieces():
        if kind == "call":
            calls = message.setdefault("tool_calls", [])
            calls.append({"id": f"call_{answer.job.name[:24]}{len(calls)}", "type": "function", "function": piece})
            yield head | _choice(delta={"tool_calls": [calls[-1] | {"index": len(calls) - 1}]})
        else:
            message[kind] = message.get(kind, "") + piece
            yield head | _choice(delta={kind: piece})
    yield head | _choice(answer.finish_reason, delta={})
    if answer.fields.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(answer)}
    yield Whole(head | _choice(answer.finish_reason, message=message), object="chat.completion", usage=_usage(answer))


async def response(answer: Answer, model: str) -> AsyncIterator[Json]:
    numbers, output = count(), list[Json]()
    whole: Json = {"id": f"resp_{answer.job.name}", "object": "response", "created_at": int(time.time())}
    whole |= answer.fields.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}) | {"model": model}

    def event(kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}

    def about_item(kind: str, **fields: Any) -> Json:
        return event(kind, output_index=len(output) - 1, item_id=output[-1]["id"], **fields)

    def closing() -> list[Json]:
        if not output or output[-1]["status"] == "completed":
            return []
        (item := output[-1])["status"] = "completed"
        if part := item.get("content", [None])[0]:
            ends = [about_item(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])]
            ends.append(about_item("content_part.done", content_index=0, part=part))
        else:
            ends = [about_item("function_call_arguments.done", name=item["name"], arguments=item["arguments"])]
        return [*ends, about_item("output_item.done", item=item)]

    for kind in ("created", "in_progress"):
        yield event(kind, response=whole | {"status": "in_progress", "output": []})
    async for kind, piece in answer.pieces():
        item, part = _ITEMS[kind]
        if part is None or not output or output[-1]["type"] != item["type"]:
            for each in closing():
                yield each
            name = f"{answer.job.name[:24]}{len(output)}"
            own = piece | {"call_id": f"call_{name}"} if part is None else {"content": []}
            output.append(item | own | {"id": f"item_{name}", "status": "in_progress"})
            yield about_item("output_item.added", item=output[-1])
            if part is not None:
                output[-1]["content"] = [part | {"text": ""}]
                yield about_item("content_part.added", content_index=0, part=output[-1]["content"][0])
        if part is not None:
            output[-1]["content"][0]["text"] += piece
            yield about_item(f"{part['type']}.delta", content_index=0, delta=piece, logprobs=[])
    for each in closing():
        yield each
    is_cut, usage = answer.finish_reason == "length", _usage(answer, "input", "output")
    whole |= {"status": "incomplete" if is_cut else "completed", "output": output}
    whole |= {"incomplete_details": {"reason": "max_output_tokens"} if is_cut else None}
    whole["usage"] = usage | {"output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens}}
    yield event(whole["status"], response=whole)
    yield Whole(whole)


#: For each kind of piece, the Responses API's item and the part of it that holds the text.
_ITEMS: dict[str, tuple[Json, Json | None]] = {
    "content": ({"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []}),
    "reasoning_content": ({"type": "reasoning", "summary": []}, {"type": "reasoning_text"}),
    "call": ({"type": "function_call"}, None),
}


def _head(answer: Answer, model: str, prefix: str, kind: str) -> Json:
    return {"id": f"{prefix}-{answer.job.name}", "object": kind, "created": int(time.time()), "model": model}


def _choice(finish_reason: str | None = None, **fields: Any) -> Json:
    return {"choices": [{"index": 0, "logprobs": None, "finish_reason": finish_reason, **fields}]}


def _usage(answer: Answer, read: str = "prompt", written: str = "completion") -> Json:
    return {
        f"{read}_tokens": len(answer.job.prompt),
        f"{written}_tokens": len(answer.tokens),
        "total_tokens": len(answer.job.prompt) + len(answer.tokens),
        f"{read}_tokens_details": {"cached_tokens": answer.job.cached or 0},
    }
