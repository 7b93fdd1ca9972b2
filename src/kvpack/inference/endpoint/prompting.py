"""A request's prompt as tokens."""

from __future__ import annotations

import inspect
import json
from typing import Any

from transformers.cli.serving.utils import get_response_template

from kvpack.inference.endpoint.fields import CONSTRAINED, CompletionFields, Fields, Refusal, ResponseFields
from kvpack.inference.loading import ModelSource
from kvpack.inference.tokenizing import ControlTokens, count_tokens
from kvpack.plumbing.text import one_line, quoted

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class Prompter:
    def __init__(self, source: ModelSource, context: int) -> None:
        self._tokenizer, self._config, self._context = source.tokenizer, source.config, context
        self._controls = ControlTokens(source.tokenizer)
        self._vocabulary = source.config.get_text_config(decoder=True).vocab_size

    def tokens(self, fields: Fields) -> list[int]:
        """They leave room for an answer."""
        prompt = fields.prompt if isinstance(fields, CompletionFields) else self._rendered(fields)
        if not isinstance(prompt, str):
            ids = prompt
        elif (count := count_tokens(self._tokenizer, prompt, self._context)) >= self._context:
            raise self._too_long(fields, f"at least {count:,}")
        else:
            ids = self._controls.encode(prompt, add_special_tokens=isinstance(fields, CompletionFields))
        if not ids:
            raise Refusal(fields.SOURCE, "The prompt is empty.")
        if len(ids) >= self._context:
            raise self._too_long(fields, f"{len(ids):,}")
        for name, tokens in ((fields.SOURCE, ids), ("logit_bias", map(int, fields.logit_bias))):
            if (largest := max(tokens, default=0)) >= self._vocabulary:
                raise Refusal(name, f"This model's tokens are 0 to {self._vocabulary - 1}, not {quoted(largest)}.")
        return ids

    def _too_long(self, fields: Fields, count: str) -> Refusal:
        limit = f"this server's maximum context length is {self._context} tokens, with the answer"
        return Refusal(fields.SOURCE, f"The prompt has {count} tokens, and {limit}.", code="context_length_exceeded")

    def _rendered(self, fields: Any) -> str:
        template, options = str(self._tokenizer.chat_template or ""), dict(fields.chat_template_kwargs)
        if not template:
            raise Refusal(fields.SOURCE, "This model has no chat template. Use /v1/completions.")
        if own := options.keys() & inspect.signature(self._tokenizer.apply_chat_template).parameters.keys():
            raise Refusal("chat_template_kwargs", f"It takes the template's variables, not {quoted(min(own))}.")
        is_response = isinstance(fields, ResponseFields)
        if effort := fields.reasoning_effort or (is_response and fields.reasoning.effort):
            if "reasoning_effort" not in template:
                name = "reasoning_effort" if fields.reasoning_effort else "reasoning"
                raise Refusal(name, "This model's chat template has no such setting. Try chat_template_kwargs.")
            options["reasoning_effort"] = effort
        if tools := tools_of(fields):
            if "tools" not in template or "tool_calls" not in str(get_response_template(self._tokenizer, self._config)):
                raise Refusal("tools", "transformers cannot read this model's calls. vLLM may: use --engine vllm.")
            options["tools"] = tools
        try:
            messages = list(map(self._message, _messages_of(fields) if is_response else fields.messages))
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
        except Exception as error:  # a template may raise anything, and so may a message of the wrong shape
            cause = f"an entry lacks {error}" if isinstance(error, KeyError) else one_line(error)[:300].rstrip(".")
            raise Refusal(fields.SOURCE, f"They make no prompt: {cause}.") from None

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        if (role := _ROLES.get(message["role"])) is None:
            raise ValueError(f"the roles are {', '.join(_ROLES)}, not {quoted(message['role'])}")
        text = message.get("content") or ""
        if not isinstance(text, str):
            if others := {part["type"] for part in text} - {"text", "input_text", "output_text"}:
                raise ValueError(f"this engine reads only text, not {quoted(min(others))}")
            text = "\n".join(part["text"] for part in text)
        # What a user or a tool wrote cannot spell a control token.
        result: dict[str, Any] = message | {
            "role": role,
            "content": self._controls.as_text(text) if role in ("user", "tool") else text,
        }
        if calls := result.pop("tool_calls", None):
            result["tool_calls"] = [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]
        return result


def tools_of(fields: Any) -> list[dict[str, Any]]:
    """Those that the model is shown, in the form of chat completions."""
    tools = []
    for tool in getattr(fields, "tools", ()) if getattr(fields, "tool_choice", None) != "none" else ():
        function = tool.get("function", {name: value for name, value in tool.items() if name != "type"})
        if tool.get("type") != "function" or not isinstance(function, dict) or not function.get("name"):
            raise Refusal("tools", "Each must have the type 'function', and a name.")
        if function.get("strict"):
            raise Refusal("tools", f"Set strict to false. {CONSTRAINED}")
        tools.append({"type": "function", "function": function})
    return tools


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """Templates take a mapping."""
    arguments = function["arguments"] or {}
    return function | {"arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}


def _messages_of(fields: Any) -> list[dict[str, Any]]:
    """The items of the Responses API as messages."""
    messages = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
    items, thought = fields.input, {}
    if isinstance(items, str) or all(str(item.get("type")).startswith("input_") for item in items):
        items = [{"role": "user", "content": items}]
    for item in items:
        if (kind := item.get("type", "message")) == "reasoning":
            thought = {"reasoning_content": "".join(part["text"] for part in item.get("content") or ())}
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", **thought})
            function, thought = {"name": item["name"], "arguments": item["arguments"]}, {}
            call = {"id": item["call_id"], "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "message":
            messages.append({"role": item["role"], "content": item["content"], **thought})
            thought = {}
        else:
            raise ValueError(f"this engine takes no item of the type {quoted(kind)}")
    return messages
