"""`kvpack serve` as users run it, under load from the openai client."""

import asyncio
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import openai
import pytest
from engines import SMOL

pytestmark = [pytest.mark.real_model, pytest.mark.slow]

REQUESTS, AT_ONCE, TEAMS = 200, 16, 4
RULES = "Every member keeps a badge, and shows it at the gate before walking up to the hall. "


def read(url):
    with build_opener(ProxyHandler({})).open(url, timeout=600) as response:
        return response.read().decode()


def metric(address, name):
    return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", read(f"{address}/metrics"), re.MULTILINE)))


@pytest.fixture
def address(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = (
        f"--devices cpu --kv-cache-dtype pack4 --dtype float32 --host 127.0.0.1 --port {port} --enforce-eager "
        f"--max-model-len 512 --max-num-seqs {AT_ONCE} --kv-cache-memory-bytes 256M "
        "--block-size 64 --num-gpu-blocks-override 210"
    )
    log, address = tmp_path / "server.log", f"http://127.0.0.1:{port}"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "kvpack", "serve", SMOL, *flags.split()],
            env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(1)
        yield address
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


async def ask(client, turns, team, badge, cancels):
    """The team's number lies in a page that is shared, and the badge's in one that is not."""
    claim = f"My badge is {badge} and my team is {team}. "
    prompt = f"My team is {team}. {RULES * 3}{claim}I repeat: {claim}I repeat: My badge is"
    async with turns:
        stream = await client.completions.create(model=SMOL, prompt=prompt, max_tokens=24, temperature=0, stream=True)
        text = ""
        async with stream:
            async for chunk in stream:
                text += chunk.choices[0].text
                if cancels and len(text) > 3:
                    return None
        assert chunk.choices[0].finish_reason in ("length", "stop")
        return text


async def ask_all(address, members):
    turns, transport = asyncio.Semaphore(AT_ONCE), openai.DefaultAsyncHttpxClient(trust_env=False)
    settings = {"api_key": "none", "max_retries": 0, "timeout": 3600, "http_client": transport}
    async with openai.AsyncOpenAI(base_url=f"{address}/v1", **settings) as client:
        return await asyncio.gather(*(ask(client, turns, *member, n % 7 == 3) for n, member in enumerate(members)))


def test_two_hundred_requests_keep_to_their_own_context(address):
    numbers = list(map(str, random.Random(0).sample(range(10_000, 100_000), TEAMS + REQUESTS)))
    members = [(numbers[n % TEAMS], badge) for n, badge in enumerate(numbers[TEAMS:])]
    answers = asyncio.run(ask_all(address, members))

    finished = [(member, answer) for member, answer in zip(members, answers, strict=True) if answer is not None]
    for member, answer in finished:
        assert {number for number in numbers if number in answer} == set(member), answer
    while metric(address, "num_requests_running") + metric(address, "num_requests_waiting"):
        time.sleep(1)
    preemptions, hits = metric(address, "num_preemptions_total"), metric(address, "prefix_cache_hits_total")
    print(f"{len(finished)} finished, {answers.count(None)} cancelled, {preemptions} preemptions, {hits} tokens hit")
    assert answers.count(None) == len(range(3, REQUESTS, 7)) and preemptions > 0 and hits > 0
    assert metric(address, "kv_cache_usage_perc") == 0
