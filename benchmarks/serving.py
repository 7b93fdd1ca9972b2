"""`kvpack serve --engine transformers` beside `transformers serve`, through the openai client.

python benchmarks/serving.py [MODEL] [--kv-cache-dtype mix4]

With --restart, it measures instead what --prompt-cache saves after the server was killed:

python benchmarks/serving.py --restart --kv-cache-dtype pack4
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import openai
from transformers import AutoConfig, AutoTokenizer

CONTEXT, DOCUMENT, REQUESTS, NEW = 2000, 4000, 8, 48
KNOWN_PROMPT = 8000
START_SECONDS = 900


@contextlib.contextmanager
def server(words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *words, "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, start_new_session=True, **quiet)
    try:
        for _ in range(START_SECONDS):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
                break
            if process.poll() is not None:
                sys.exit(f"This did not start: {' '.join(command)}")
            time.sleep(1)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", timeout=600, max_retries=0)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def arrivals(client, model, prompt, new):
    """When the request was sent, and when each piece of its answer came."""
    times = [time.perf_counter()]
    stream = client.completions.create(model=model, prompt=prompt, max_tokens=new, temperature=0, stream=True)
    return times + [time.perf_counter() for piece in stream if piece.choices and piece.choices[0].text]


def decode_rate(client, model, prompts):
    """Pieces per second while all requests are decoding. A piece is a token, unless that is part of a character."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        runs = list(pool.map(lambda prompt: arrivals(client, model, prompt, NEW), prompts))
    begin, end = max(run[1] for run in runs), min(run[-1] for run in runs)
    return sum(begin < moment <= end for run in runs for moment in run[1:]) / (end - begin)


def measure(client, model, prompts, document):
    for prompt in prompts:  # so that the requests of a round begin to decode together
        arrivals(client, model, prompt, 2)
    rounds = [(decode_rate(client, model, prompts[:1]), decode_rate(client, model, prompts)) for _ in range(3)]
    one, many = map(statistics.median, zip(*rounds, strict=True))
    first, second = (arrivals(client, model, f"{document}\n{question}", 4) for question in ("In short, the", "Who is"))
    waits = {"first_question_seconds": first[1] - first[0], "second_question_seconds": second[1] - second[0]}
    return {"one_request": one, f"{REQUESTS}_requests": many} | waits


def first_token(client, model, prompt):
    """The seconds until it came, the whole answer, and the prompt's cached tokens."""
    began, options = time.perf_counter(), {"stream": True, "stream_options": {"include_usage": True}}
    stream = client.completions.create(model=model, prompt=prompt, max_tokens=16, temperature=0, **options)
    pieces = [(time.perf_counter(), piece) for piece in stream]
    text = "".join(piece.choices[0].text for _, piece in pieces[:-1])
    return pieces[0][0] - began, text, pieces[-1][1].usage.prompt_tokens_details.cached_tokens


def measure_restart(words, model, prompt):
    """Both timed requests are their server's first. The files may still be in the system's page cache."""
    with tempfile.TemporaryDirectory() as folder:
        with server([*words, "--prompt-cache", folder]) as client:
            cold, in_memory = (first_token(client, model, prompt) for _ in range(2))
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        with server([*words, "--prompt-cache", folder]) as client:
            restarted = first_token(client, model, prompt)
    config = AutoConfig.from_pretrained(model)
    values = len(prompt) * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2
    return {
        "cold_seconds": round(cold[0], 2),
        "restarted_seconds": round(restarted[0], 2),
        "times_sooner": round(cold[0] / restarted[0], 1),
        "cached_tokens": restarted[2],
        "same_answer_as_from_memory": restarted[1] == in_memory[1],
        "bits_per_value_on_disk": round(8 * size / values, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kv-cache-dtype", default="mix4")
    parser.add_argument("--restart", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # of the completions route, which takes a prompt as it is
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer((files("kvpack") / "measuring/texts/held_out.txt").read_text(encoding="utf-8")).input_ids
    prompts = [tokenizer.decode(ids[first : first + CONTEXT]) for first in range(100, 100 + 400 * REQUESTS, 400)]
    document = tokenizer.decode(ids[:DOCUMENT])

    ours = ["kvpack", "serve", args.model, "--engine", "transformers", "--kv-cache-dtype", args.kv_cache_dtype]
    if args.restart:
        print(json.dumps(measure_restart(ours, args.model, (ids * 2)[:KNOWN_PROMPT])))
        return
    stock = ["transformers.cli.transformers", "serve", args.model, "--continuous-batching", "--cb-num-blocks", "128"]
    servers = {
        "kvpack": ours,
        "kvpack --compile": [*ours, "--compile"],
        **{f"stock in {dtype}": [*stock, "--dtype", dtype] for dtype in ("float32", "bfloat16")},
    }
    for name, words in servers.items():
        with server(words) as client:
            figures = measure(client, args.model, prompts, document)
        print(json.dumps({"server": name} | {key: round(value, 2) for key, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
