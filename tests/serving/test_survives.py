"""No request stops the server, stalls it, or changes another's answer."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from support.endpoint import saved_model, serving
from support.generation import letter_tokenizer
from support.tiny_models import tiny_model
from transformers import LlamaForCausalLM

from kvpack.inference.endpoint import fields

ODD = [None, "", [], {}, [[]], [{}], [None], -1, 0, 10**30, 1e308, 1e-320, True, "\ud800", "\0", [10**9], {"9999": 1}]
ODD += [float("nan"), [{"role": "user", "content": [{"type": "image_url"}]}], [{"role": [], "content": 1}], "x" * 3000]
BODIES = [
    b"",
    b"[]",
    b"\xff",
    b"[" * 10**5,
    b'{"prompt": "' + b"word " * 10**6 + b'"}',
    b'{"seed": ' + b"9" * 5000 + b"}",
]
ROUTES = [
    ("/v1/completions", fields.CompletionFields, {"prompt": "Hi"}),
    ("/v1/chat/completions", fields.ChatFields, {"messages": [{"role": "user", "content": "Hi"}]}),
    ("/v1/responses", fields.ResponseFields, {"input": "Hi"}),
]


def test_a_storm_of_odd_huge_and_abandoned_requests(server):
    prompts = ["A shared opening. " * 8 * (number % 3) + f"Number {number}. " * 9 for number in range(6)]
    expected = {prompt: server.text(prompt, 70) for prompt in prompts}

    def client(seed):
        chance = random.Random(seed)
        path, kind, body = chance.choice(ROUTES)
        if seed % 10 == 0:
            assert server.text(prompt := chance.choice(prompts), 70) == expected[prompt]
        elif seed % 10 == 1:
            long = {"prompt": chance.choice("abc") * chance.randrange(1, 600), "stream": chance.random() < 0.7}
            connection = server.send("/v1/completions", long)
            if long["stream"] and chance.random() < 0.7:
                connection.getresponse().read(chance.randrange(5000))
            connection.close()
        elif seed % 20 == 2:
            assert server.call(path, chance.choice(BODIES))[0] in (400, 413)
        else:
            odd = {chance.choice([kind.SOURCE, *kind.model_fields]): chance.choice(ODD)}
            status, text = server.call(path, body | {"max_tokens": 2, "temperature": 1, "stop": "e"} | odd)
            assert status == 200 or (status == 400 and json.loads(text)["error"]["message"]), (odd, text)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(client, range(300)))
    assert server.complete("x" * 638, 2).usage.total_tokens == 640
    while server.metrics()["requests_running"]:
        time.sleep(0.02)
    assert server.call("/health")[0] == 200


def test_a_huge_body_is_not_tokenized(server, monkeypatch):
    monkeypatch.setattr(type(letter_tokenizer()), "__call__", lambda *args, **options: pytest.fail("it was tokenized"))
    status, text = server.call("/v1/completions", {"prompt": "word " * 10**6})
    assert status == 413 and "1,069,056" in text


def test_health_tells_of_a_model_that_keeps_failing(server, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(LlamaForCausalLM, "forward", lambda *args, **options: torch.empty(2**58))
        for health in (200, 200, 503):
            with pytest.raises(openai.InternalServerError):
                server.complete("Hello")
            assert server.call("/health")[0] == health
    assert server.text("Hello") and server.call("/health")[0] == 200


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("falcon_h1", {}),
        ("pegasus", {}),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 150}),
    ],
)
def test_a_model_that_cannot_be_batched_says_so_and_keeps_its_prefix(tmp_path, caplog, family, options):
    model, prompt = tiny_model(family, **options), ("A long document. " * 12)[:200]
    with serving(saved_model(tmp_path, family, **options), "--kv-cache-dtype", "float32") as server:
        assert "one request at a time" in caplog.text
        for text, cached in ((prompt[:145], 0), (prompt, None), (prompt[:-3] + "Why?" * 9, 168)):
            ids = list(text.encode())
            with torch.no_grad():
                for _ in range(8):
                    ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
            result = server.complete(text, 8)
            assert result.choices[0].text == letter_tokenizer().decode(ids[-8:], skip_special_tokens=True)
            assert cached is None or result.usage.prompt_tokens_details.cached_tokens >= cached
