"""One server whose pool is too small, under everything that SGLang's scheduler does to a request."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.measuring import save_with_tokenizer, small_model
from support.sglang_server import error_of, prompt_of, reference, serve

POOL = 2048
#: Of a log-probability in pack8. `test_the_judge_sees_another_context` shows what wrong rows would do.
CLOSE = 0.05


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(small_model(max_position_embeddings=4096), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def exact(folder):
    return reference(folder)


def retract_often():
    """With SGLang's own switch. It admits so carefully that a full pool alone hardly ever makes it retract."""
    from sglang.srt.managers import scheduler

    scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, 15


@pytest.fixture(scope="module")
def server(folder):
    options = {"max_total_tokens": POOL, "context_length": 4096, "max_running_requests": 16}
    options |= {"chunked_prefill_size": 256, "enable_mixed_chunk": True}
    with serve(folder, "pack8", prepare=retract_often, **options) as running:
        yield running


def test_it_listens_only_on_the_loopback(server):
    assert server.addresses() == {"127.0.0.1"}


@pytest.mark.parametrize(("tokens", "new"), [(1, 135), (63, 3), (64, 3), (129, 70), (900, 8)])
def test_prompts_in_chunks_and_answers_across_pages(server, exact, tokens, new):
    prompt = prompt_of(tokens, seed=tokens)
    assert error_of(exact, prompt, server.generate(prompt, new)) < CLOSE


def test_the_judge_sees_another_context(server, exact):
    prompt = prompt_of(100, seed=1)
    assert error_of(exact, prompt_of(4, seed=2) + prompt[4:], server.generate(prompt, 30)) > 3 * CLOSE


def test_a_hit_gets_its_own_sinks_whoever_had_its_slot(server, exact):
    documents = [prompt_of(130, seed) for seed in (10, 11, 12)]
    for turn in range(3):  # read, hit with sinks that are made again, and hit with kept ones
        for document in documents:
            answer = server.generate(prompt := document + prompt_of(69, turn), 12)
            assert answer["cached_tokens"] == (128 if turn else 0)
            assert error_of(exact, prompt, answer) < CLOSE


def test_a_hit_leaves_a_page_of_its_prompt_for_the_exact_rows(server):
    server.generate(text := prompt_of(257, seed=30), 1)
    assert [server.generate(text[:length], 1)["cached_tokens"] for length in (65, 255, 256, 257)] == [0, 128, 192, 192]


def test_pages_that_an_answer_filled_are_hit(server, exact):
    prompt = prompt_of(2, seed=20)
    prompt += [token for _, token, _ in server.generate(prompt, 140)["output_token_logprobs"]]
    answer = server.generate(prompt := prompt + prompt_of(50, seed=21))
    assert answer["cached_tokens"] == 128 and error_of(exact, prompt, answer) < CLOSE


def test_a_request_that_can_never_fit_gets_an_error_and_the_server_goes_on(server, folder):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    for tokens in (POOL + 100, POOL - 80):  # the second fits, but not with the page that the scheduler wants spare
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model=folder, prompt=prompt_of(tokens, seed=0), max_tokens=4)
    assert client.completions.create(model=folder, prompt="Hello", max_tokens=1).usage.completion_tokens == 1


def test_200_requests_with_shared_prefixes_cancellations_and_retractions(server, exact):
    documents = [prompt_of(110 + 5 * seed, 100 + seed) for seed in range(24)]  # more than there are kept sinks

    def ask(index):
        chance = random.Random(index)
        prompt = documents[(index // 3 + chance.randrange(3)) % 24] + prompt_of(chance.randrange(1, 40), index)
        if index % 10:
            return prompt, server.generate(prompt, chance.choice([2, 4, 8, 8, 40]))
        body = {"input_ids": prompt, "rid": f"r{index}", "stream": True}
        body["sampling_params"] = {"max_new_tokens": 1000, "ignore_eos": True}
        with server.session.post(f"{server.url}/generate", json=body, stream=True, timeout=900) as reply:
            next(lines := filter(None, reply.iter_lines()))
            server.call("/abort_request", {"rid": body["rid"]})
            last = json.loads([line for line in lines if b"meta_info" in line][-1].removeprefix(b"data:"))
        assert last["meta_info"]["finish_reason"]["type"] == "abort"
        return None

    with ThreadPoolExecutor(16) as clients:
        answers = list(filter(None, clients.map(ask, range(200))))
    assert len(answers) == 180 and max(error_of(exact, *answer) for answer in answers) < CLOSE
    assert sum(answer["cached_tokens"] > 0 for _, answer in answers) > 20
    assert any(answer["num_retractions"] for _, answer in answers)

    assert server.call("/flush_cache?timeout=60", {}).ok  # it refuses while any request holds memory
    whole = prompt_of(POOL - 140, seed=3)
    answer = server.generate(whole, 4)
    assert answer["cached_tokens"] == 0 and error_of(exact, whole, answer) < CLOSE
    assert "leak" not in server.log and "Traceback" not in server.log
