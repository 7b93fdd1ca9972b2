"""`kvpack serve` in a process of its own, and 200 requests to SmolLM2 from the openai client."""

import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import openai
import pytest

from support.measuring import SMOL
from support.ports import free_port, is_listening

REQUESTS, AT_ONCE, TEAMS = 200, 16, 4
RULES = "Every member keeps a badge, and shows it at the gate before walking up to the hall. "
PATIENCE = 3600  # seconds


@contextmanager
def kvpack_serve(model, flags, log, ready, environment=()):
    """Yields the address and the process, once it listens and the file `log` has the words `ready`."""
    port = free_port()
    command = [sys.executable, "-m", "kvpack", "serve", model, *flags, "--port", str(port)]
    with log.open("w") as output:
        streams = {"stdout": output, "stderr": output}
        process = subprocess.Popen(command, env=os.environ | dict(environment), start_new_session=True, **streams)
    try:
        deadline = time.monotonic() + PATIENCE
        while ready not in log.read_text() or not is_listening(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}", process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def client_for(address):
    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{address}/v1", api_key="none", max_retries=0, timeout=PATIENCE, http_client=transport
    )


def assert_each_keeps_to_its_context(address):
    """Each answer must repeat its own two numbers and no other. Every seventh client hangs up."""
    numbers = list(map(str, random.Random(0).sample(range(10_000, 100_000), TEAMS + REQUESTS)))
    members = [(numbers[index % TEAMS], badge) for index, badge in enumerate(numbers[TEAMS:])]
    with client_for(address) as client, ThreadPoolExecutor(AT_ONCE) as pool:
        answers = list(pool.map(lambda index: _ask(client, *members[index], index % 7 == 3), range(REQUESTS)))
    assert answers.count(None) == len(range(3, REQUESTS, 7))
    for member, answer in zip(members, answers, strict=True):
        assert answer is None or {number for number in numbers if number in answer} == set(member), answer


def _ask(client, team, badge, cancels):
    """The team's number lies in a shared page, and the badge's in one that is not. The answer needs a new page."""
    claim = f"My badge is {badge} and my team is {team}. "
    opening = f"My team is {team}. {RULES * 6}Those are all the rules that we have. "
    prompt = f"{opening}{claim}I repeat: {claim}I repeat: My badge is"
    text, reason = "", None
    with client.completions.create(model=SMOL, prompt=prompt, max_tokens=20, temperature=0, stream=True) as stream:
        for choice in (choice for chunk in stream for choice in chunk.choices):
            text, reason = text + choice.text, choice.finish_reason
            if cancels and len(text) > 3:
                return None
    assert reason in ("length", "stop")
    return text


def assert_the_pool_is_whole(address, tokens):
    """A prompt of `tokens`, which leaves no block for anything else, runs. One that can never fit gets an error."""
    with client_for(address) as client:
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model=SMOL, prompt=" the" * 2 * tokens, max_tokens=2)
        assert client.completions.create(model=SMOL, prompt=" the" * tokens, max_tokens=2).usage.prompt_tokens == tokens
