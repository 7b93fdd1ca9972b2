"""The fields of a request. Each is honoured, or refused by its name."""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kvpack.plumbing.text import quoted

CONSTRAINED = "This engine does not constrain an answer to a schema or a tool. vLLM does: use --engine vllm."
#: A client's own labels, which ask nothing of the answer.
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
#: Fields that we lack, and those of their values that ask for nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("echo", "logprobs", "store", "background"), (False,)),
    "top_logprobs": (0,),
    "suffix": ("",),
    "include": ([],),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "truncation": ("disabled",),
    "response_format": ({"type": "text"},),
    "text": ({}, {"format": {"type": "text"}}),
}
_CONSTRAINTS = {"response_format", "text", "tool_choice", "function_call", "structured_outputs", "guided_json"}


class Refusal(Exception):
    def __init__(self, param: str | None, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _Reasoning(_Strict):
    effort: str | None = None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list) else value


class Fields(_Strict):
    """Those of every route. For sampling, None is the checkpoint's own setting."""

    #: The field that holds the prompt.
    SOURCE: ClassVar[str]

    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_output_tokens", "max_tokens")
    )
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], BeforeValidator(_listed)] = Field(
        [], max_length=64
    )
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # 0 and -1 keep every token
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}

    @property
    def one_call(self) -> bool:
        """Whether the answer ends with its first call of a tool."""
        return False


class CompletionFields(Fields):
    SOURCE = "prompt"
    prompt: Annotated[str | list[Annotated[int, Field(ge=0)]], BeforeValidator(_only)]


class DialogueFields(Fields):
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    @property
    def one_call(self) -> bool:
        return not self.parallel_tool_calls


class ChatFields(DialogueFields):
    SOURCE = "messages"
    messages: list[dict[str, Any]] = Field(min_length=1)


class ResponseFields(DialogueFields):
    SOURCE = "input"
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    reasoning: _Reasoning = _Reasoning()


def parse(kind: type[Fields], data: bytes) -> Fields:
    try:
        body = json.loads(data)
        json.dumps(body, ensure_ascii=False).encode()  # half of a surrogate pair is not text
    except (ValueError, RecursionError) as cause:
        raise Refusal(None, f"The body is not valid JSON in Unicode: {str(cause)[:200]}") from None
    if not isinstance(body, dict):
        raise Refusal(None, "The body must be a JSON object.")
    body = {name: value for name, value in body.items() if value is not None and name not in _LABELS}
    for name in body.keys() & _IDLE.keys():
        if json.dumps(body[name]) in map(json.dumps, _IDLE[name]):  # in Python, 0 equals False
            del body[name]
    if "max_completion_tokens" in body:  # it supersedes the other
        body.pop("max_tokens", None)
    try:
        return kind.model_validate(body)
    except ValidationError as errors:
        error = errors.errors()[0]
    name = str(error["loc"][0])[:100]
    if name in _CONSTRAINTS:
        raise Refusal(name, CONSTRAINED)
    if name in _IDLE:
        raise Refusal(name, f"This engine takes only {json.dumps(_IDLE[name][0])}, not {quoted(body[name])}.")
    if error["type"] == "extra_forbidden":
        raise Refusal(name, f"This engine cannot honour {quoted(error['loc'][-1])}. Leave it out.")
    raise Refusal(name, error["msg"] + ("." if error["type"] == "missing" else f", not {quoted(error['input'])}."))
