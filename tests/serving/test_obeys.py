"""Each field of a request is honoured or refused by name, batched or not."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completion
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as Response
from support.endpoint import saved_model, serving
from support.generation import CHAT_TEMPLATE, generate, letter_tokenizer
from support.tiny_models import tiny_model
from transformers import GenerationConfig

from kvpack.inference.endpoint.fields import CompletionFields
from kvpack.inference.endpoint.sampling import Sampler

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/completions": (Completion, {"prompt": "Hello", "max_tokens": 24}),
    "/v1/chat/completions": (Chat, {"messages": HELLO, "max_tokens": 24}),
    "/v1/responses": (Response, {"input": "Hello", "max_output_tokens": 24}),
}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
#: A value that asks for something. A field that is new in the client gets one that nothing accepts.
DEMANDS = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "n", "best_of", "top_logprobs"), 2),
    **dict.fromkeys(("echo", "logprobs", "store", "background", "stream"), True),
    **dict.fromkeys(("prompt", "input", "instructions", "suffix", "model"), "Another"),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), -2),
    "messages": [{"role": "user", "content": "Another"}],
    "temperature": 0,
    "top_p": 0.01,
    "seed": 2,
    "stop": [chr(code) for code in range(40, 100)],
    "logit_bias": {"65": 100},
    "tools": [TOOL],
    "tool_choice": "required",
    "reasoning_effort": "low",
    "reasoning": {"effort": "low"},
    "response_format": {"type": "json_object"},
}
#: Labels, and two that act only beside another field, which have tests of their own.
SILENT = {"user", "metadata", "safety_identifier", "prompt_cache_key", "stream_options", "parallel_tool_calls"}


@pytest.mark.parametrize("path", ROUTES)
def test_every_field_of_the_client_changes_the_answer_or_is_refused_by_name(server, path):
    def said(**more):
        status, text = server.call(path, fields | {"temperature": 1, "seed": 1} | more)
        if text.startswith(("data:", "event:")):
            return status, "a stream"
        body = json.loads(text)
        return status, body.get("error") or body.get("choices") or [item["content"] for item in body["output"]]

    known, fields = ROUTES[path]
    plain = said()
    assert plain[0] == 200 and plain == said(**dict.fromkeys(known.__annotations__.keys() - {*fields, *DEMANDS}))
    assert plain == said(user="me", n=1, store=False)
    for name in known.__annotations__.keys() - SILENT:
        status, got = said(**{name: DEMANDS.get(name, {"a": "b"})})
        if status == 200:
            assert name in DEMANDS and got != plain[1], name
        else:
            assert (status, got["param"], got["type"]) == (400, name, "invalid_request_error")
            assert name in got["message"] and ("vLLM" in got["message"] or name not in ("tool_choice", "text"))


def test_each_request_has_its_own_settings_whatever_runs_beside_it(server):
    model, tokenizer = tiny_model("llama", num_hidden_layers=2), letter_tokenizer()
    prompts = ["The same opening. " * 8 + f"Question {number}: " * number for number in range(8)]

    def stock(prompt, **options):
        ids = generate(model, torch.tensor([tokenizer(prompt).input_ids]), 12, **options).sequences[0, -12:]
        return tokenizer.decode(ids, skip_special_tokens=True)

    requests = [(prompt, {}, stock(prompt)) for prompt in prompts]
    requests += [(prompts[0], {"repetition_penalty": 3.0}, stock(prompts[0], repetition_penalty=3.0))]
    requests += [(prompts[0], {"temperature": 5, "top_k": 1}, stock(prompts[0]))]
    requests += [(prompts[0], {"logit_bias": {"65": 100}}, "A" * 12)]
    for hot in ({"temperature": 2, "seed": seed, "presence_penalty": 1} for seed in (-1, 0, 2**63)):
        requests.append((prompts[1], hot, server.text(prompts[1], **hot)))
    assert len({text for *_, text in requests[-3:]}) == 3
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda each: server.text(each[0], **each[1]), requests)) == [each[2] for each in requests]


def test_the_sampler_draws_from_the_distribution_that_was_asked_for():
    def sampler(defaults=None, **fields):
        return Sampler(CompletionFields(prompt="a", seed=0, **fields), GenerationConfig(**defaults or {}), [])

    chances = torch.tensor([0.1, 0.4, 0.2, 0.3])
    for draw, weights in (
        (sampler(temperature=0.5), chances**2),
        (sampler(top_p=0.6), chances * (chances > 0.25)),
        (sampler(min_p=0.4), chances * (chances > 0.15)),
        (sampler({"do_sample": True, "top_k": 2}), chances * (chances > 0.25)),
        (sampler(), chances == 0.4),
    ):
        counts = Counter(draw(chances.log()) for _ in range(1500))
        assert [counts[token] / 1500 for token in range(4)] == pytest.approx(
            (weights / weights.sum()).tolist(), abs=0.04
        )
    for penalty, tokens in (("frequency_penalty", [0, 0, 1, 0]), ("presence_penalty", [0, 0, 0, 0])):
        draw = sampler(**{penalty: 1.0})
        assert [draw(torch.tensor([1.5, 0])) for _ in range(4)] == tokens


def test_a_stop_is_cut_out_of_a_stream_too(server):
    whole = server.text("Hello", 30)
    stop = whole[9:12]
    expected, stops = whole[: whole.index(stop)], [stop, whole[:2] + "\N{SNOWMAN}"]
    result = server.complete("Hello", 30, stop=stops)
    assert (result.choices[0].text, result.choices[0].finish_reason) == (expected, "stop")
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.client.completions.create(model=server.model, prompt="Hello", stop=stops, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected and last.usage == result.usage
    assert server.text("Hello", 30, stop=whole[-1] + "\N{SNOWMAN}") == whole


def test_the_context_bounds_a_prompt_and_its_answer(server):
    assert server.client.models.list().data[0].max_model_len == 640
    result = server.complete("x" * 630, None)
    assert (result.usage.total_tokens, result.choices[0].finish_reason) == (640, "length")
    with pytest.raises(openai.BadRequestError, match="maximum context length is 640"):
        server.complete("x" * 640)


def test_a_conversation_is_reused_and_counted(server):
    messages, before = [{"role": "user", "content": "A long question. " * 20}], server.metrics()
    first = server.client.chat.completions.create(model=server.model, messages=messages, max_tokens=5)
    messages += [first.choices[0].message.model_dump(), *HELLO]
    second = server.client.responses.create(model=server.model, input=messages, max_output_tokens=5)
    cached, after = second.usage.input_tokens_details.cached_tokens, server.metrics()
    assert first.usage.prompt_tokens_details.cached_tokens < 10 and cached >= 300 and second.status == "incomplete"
    assert cached <= after["cache_hit_tokens_total"] - before["cache_hit_tokens_total"] < cached + 10
    assert after["cache_bytes"] >= 2 * after["cache_bytes_16bit"] == 4 * after["cache_tokens"] * 2 * 2 * 32 > 0
    assert any(name.startswith('cache_info{format="float32"') for name in after)


def test_a_key_and_a_name(folder, caplog):
    with serving(
        folder, "--api-key", "sesame", "none", "--served-model-name", "small", "--max-model-len", 50
    ) as server:
        for path, body in (("/v1/models", None), ("/metrics", None), ("/v1/completions", {"prompt": "a"})):
            assert [server.call(path, body, {"Authorization": f"Bearer {key}"})[0] for key in ("é", "sesame")] == [
                401,
                200,
            ]
            assert server.call(path, body)[0] == 401
        assert server.call("/health")[0] == 200 and server.client.models.retrieve("small").max_model_len == 50
        with pytest.raises(openai.BadRequestError, match="model: This is 'small'"):
            server.complete("a")
    assert "sesame" not in caplog.text


def test_reasoning_and_calls_of_tools(tmp_path, monkeypatch):
    call = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    script, prompts = [f"<think>Hm.</think>\n\nSo:{call}{call}"], []

    class Scripted:
        def __init__(self, fields, defaults, prompt):
            prompts.append(bytes(prompt).decode())
            self.tokens = iter([*script[0].encode(), 1])

        def __call__(self, logits):
            return next(self.tokens)

    monkeypatch.setattr("kvpack.inference.endpoint.answers.Sampler", Scripted)
    history = "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments.a }}{% endfor %}{% endfor %}"
    model = saved_model(tmp_path, "qwen3", "{{ tools }}" + history + CHAT_TEMPLATE + "<|im_start|>assistant\n\n")
    GenerationConfig(eos_token_id=1).save_pretrained(model)
    with serving(model) as server:
        chat, asked = server.client.chat.completions, {"model": model, "messages": HELLO, "tools": [TOOL]}
        with chat.stream(**asked | {"tools": openai.omit}) as stream:
            streamed = stream.get_final_completion()
        for [choice] in (chat.create(**asked).choices, streamed.choices):
            message = choice.message
            assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm.", "So:", "tool_calls")
            assert [each.function.arguments for each in message.tool_calls] == ['{"a": 1}'] * 2
        assert len(chat.create(**asked, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        assert "'add'" in prompts[-1] and chat.create(**asked, tool_choice="none") and "add" not in prompts[-1]

        tools = [{"type": "function", **TOOL["function"]}]
        with server.client.responses.stream(model=model, input="Hello", tools=tools) as stream:
            output = stream.get_final_response().output
        assert [item.type for item in output] == ["reasoning", "message", "function_call", "function_call"]
        script[0] = "<tool_call>{broken</tool_call>."
        result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "It is 2."}
        later = server.client.responses.create(model=model, input=[*HELLO, *(x.to_dict() for x in output), result])
        assert later.output_text == script[0] and "11[user]Hello\n[assistant]So:\n[tool]It is 2." in prompts[-1]
