"""A real SGLang server on the loopback, and transformers' float32 model to judge its answers by."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import psutil
import requests
import torch
from transformers import AutoModelForCausalLM

from support.ports import free_port, is_listening

ROOT = Path(__file__).parents[2]
PATIENCE = 900  # seconds
SMALL = {"dtype": "float32", "max_total_tokens": 2048, "context_length": 1024, "max_running_requests": 4}


class DidNotStart(Exception):
    """With the whole log."""


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.url, self._log = process, port, f"http://127.0.0.1:{port}", log
        self.session = requests.Session()
        self.session.trust_env = False

    @property
    def log(self):
        return self._log.read_text()

    def call(self, path, body=None):
        return self.session.request("GET" if body is None else "POST", self.url + path, json=body, timeout=PATIENCE)

    def generate(self, prompt, new=8, **more):
        """The answer's `meta_info`, with its tokens and their log-probabilities."""
        sampling = {"max_new_tokens": new, "temperature": 0, "ignore_eos": True}
        reply = self.call(
            "/generate", {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True} | more
        )
        assert reply.ok, reply.text
        answers = reply.json()
        return [answer["meta_info"] for answer in answers] if isinstance(answers, list) else answers["meta_info"]

    def processes(self):
        return [own := psutil.Process(self.process.pid), *own.children(recursive=True)]

    def addresses(self):
        sockets = [one for process in self.processes() for one in process.net_connections()]
        return {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}

    def wait(self):
        deadline = time.monotonic() + PATIENCE
        while "ready to roll" not in self.log or not is_listening(self.port):
            if not self.process.is_alive() or "Received sigquit" in self.log or time.monotonic() > deadline:
                raise DidNotStart(self.log)
            time.sleep(0.3)


@contextmanager
def serve(model, name, environment=None, spawned=False, prepare=None, **options):
    """Unless `spawned`, its processes are forks of this one, which saves each the import. The first calls `prepare`."""
    port = free_port()
    options = {"model_path": model, "kv_cache_dtype": name, "host": "127.0.0.1", "port": port} | SMALL | options
    options |= {"device": "cpu", "skip_server_warmup": True, "watchdog_timeout": PATIENCE, "grammar_backend": "none"}
    options |= {"sleep_on_idle": True}
    words = []
    for option, value in options.items():
        words += [] if value is None else ["--" + option.replace("_", "-"), *[str(value)] * (value is not True)]
    if not spawned:
        import_module("sglang.srt.entrypoints.http_server")
        import_module("sglang.srt.models.registry")
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("a") as output:
        meeting = loopback(folder, options.get("tp_size", 1))
        start = partial(_launch, words, meeting | (environment or {}), output, spawned, prepare)
        (process := multiprocessing.get_context("fork").Process(target=start)).start()
        server = Server(process, port, log)
        try:
            server.wait()
            yield server
        finally:
            print("".join(server.log.partition("Traceback")[1:])[:6000], end="")
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def loopback(folder, ranks=1):
    """The environment of a server. Without it, the ranks meet on a port that listens on every interface."""
    meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/ranks"}
    return meeting | {"SGLANG_CPU_OMP_THREADS_BIND": "|".join([f"0-{os.cpu_count() - 1}"] * ranks)}


def _launch(words, environment, output, spawned, prepare):
    os.setsid()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    if spawned:
        os.execv(sys.executable, [sys.executable, "-m", "sglang.launch_server", *words])
    sys.stdout = sys.stderr = open(2, "w", buffering=1)  # noqa: SIM115
    logging.root.handlers.clear()  # pytest's own would swallow what is logged before SGLang sets up its log
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    import_module("cpu_kernels").install()
    if prepare:
        prepare()
    from sglang.launch_server import load_plugins, prepare_server_args, run_server

    load_plugins()
    arguments = prepare_server_args(words)
    _warm_up_once_listening(arguments.port)
    try:
        run_server(arguments)
    except Exception:  # multiprocessing would wait for the children, which never end
        traceback.print_exc()
        os._exit(1)


def _warm_up_once_listening(port):
    """With its warm-up skipped, SGLang calls itself without waiting for its own port, and may log a traceback."""
    http_server = import_module("sglang.srt.entrypoints.http_server")
    warm_up = http_server._wait_and_warmup

    def patiently(*arguments, **options):
        while not is_listening(port):
            time.sleep(0.05)
        warm_up(*arguments, **options)

    http_server._wait_and_warmup = patiently


def in_main_environment(module, *words):
    """For what needs a newer transformers than SGLang's."""
    variables = os.environ | {"PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT / 'tests'}"}
    subprocess.run([ROOT / ".venv/bin/python", "-m", module, *map(str, words)], check=True, env=variables)


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def error_of(model, prompt, answer):
    """The largest difference between an answer's log-probabilities and the exact model's for the same tokens."""
    served, tokens, _ = zip(*answer["output_token_logprobs"], strict=True)
    logits = model(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]
    return (logits.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(served)).abs().max().item()


def prompt_of(tokens, seed, vocabulary=256):
    return torch.randint(vocabulary, (tokens,), generator=torch.Generator().manual_seed(seed)).tolist()
