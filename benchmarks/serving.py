"""`kvpack serve --engine transformers` beside `transformers serve`, through the openai client.

python benchmarks/serving.py [MODEL] [--kv-cache-dtype mix4]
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
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import openai
from transformers import AutoTokenizer

CONTEXT, DOCUMENT, REQUESTS, NEW = 2000, 4000, 8, 48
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kv-cache-dtype", default="mix4")
    args = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # of the completions route, which takes a prompt as it is
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer((files("kvpack") / "evaluation/texts/held_out.txt").read_text(encoding="utf-8")).input_ids
    prompts = [tokenizer.decode(ids[first : first + CONTEXT]) for first in range(100, 100 + 400 * REQUESTS, 400)]
    document = tokenizer.decode(ids[:DOCUMENT])

    ours = ["kvpack", "serve", args.model, "--engine", "transformers", "--kv-cache-dtype", args.kv_cache_dtype]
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
