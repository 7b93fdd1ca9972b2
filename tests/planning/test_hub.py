"""Hub names, against a small stand-in for the hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.configs import LLAMA, sidecar
from support.gguf_headers import gguf_bytes

FILES = {
    "config.json": LLAMA,
    "hf_quant_config.json": sidecar(),
    "model.safetensors.index.json": {"metadata": {"total_size": 5 * 2**30}},
}
LONG_HEADER = gguf_bytes(general={"tokenizer.ggml.merges": ["a" * 5000] * 1000, "split.count": 2})
GGUFS = {
    "mmproj-Q4_K_M.gguf": gguf_bytes("clip"),
    "m-BF16.gguf": gguf_bytes(keys={"block_count": 1}),
    "m-F16.gguf": gguf_bytes(keys={"block_count": 2}) + bytes(2**23),
    **{f"big/m-Q4_K_M-0000{n}-of-00002.gguf": LONG_HEADER if n == 1 else bytes(1000) for n in (1, 2)},
}
LISTINGS = {
    "gguf": {name: len(data) for name, data in GGUFS.items()},
    "listed": {"consolidated.safetensors": 2**31, **{f"model-0000{n}-of-00002.safetensors": 2**30 for n in (1, 2)}},
}
ERRORS = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound"), "down": (503, None)}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, filename = self.path.split("/")[2], self.path.rpartition("/")[2]
        self.server.asked.add(filename)
        exists = filename in FILES and (repository != "plain" or filename == "config.json")
        status, code = ERRORS.get(repository) or ((200, None) if exists else (404, "EntryNotFound"))
        body = json.dumps(FILES.get(filename)).encode()
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", 2**30 if repository == "huge" else len(body))
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        return body

    def do_GET(self):
        path = self.path.partition("?")[0].split("/")
        if path[1] == "api" and path[4] in LISTINGS:
            files = [{"rfilename": name, "size": size} for name, size in LISTINGS[path[4]].items()]
            self.answer(200, json.dumps({"id": f"org/{path[4]}", "siblings": files}).encode())
        elif path[2] == "gguf":
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.server.sent += last + 1 - first
            self.answer(206, GGUFS["/".join(path[5:])][first : last + 1])
        else:
            self.wfile.write(self.do_HEAD())

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked, server.sent = set(), 0
    threading.Thread(target=server.serve_forever, daemon=True).start()
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    local = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}

    def plan(name, **more):
        command = [
            sys.executable,
            "-m",
            "kvpack",
            "plan",
            name,
            "--devices",
            "cpu" if "gguf" in name else "H100",
            "--json",
        ]
        return subprocess.run(command, env=kept | local | more, capture_output=True, text=True, cwd=tmp_path)

    server.plan = plan
    yield server
    server.shutdown()
    server.server_close()


def test_only_small_files_are_fetched_and_then_the_cache_will_do(hub):
    online = hub.plan("org/fp8")
    report = json.loads(online.stdout)
    assert (report["kv_cache_dtype"], report["weights"]["size"], online.stderr) == ("fp8_e4m3", 5 * 2**30, "")
    assert hub.asked >= set(FILES) and not any(name.endswith(".safetensors") for name in hub.asked)
    assert json.loads(hub.plan("org/fp8", HF_HUB_OFFLINE="1").stdout) == report


def test_a_model_needs_no_sidecar(hub):
    report = json.loads(hub.plan("org/plain").stdout)
    assert report["checkpoint_directive"] is None and "hf_quant_config" not in " ".join(report["reasons"])


@pytest.mark.parametrize(
    ("name", "cause"), [("gated", "is gated"), ("absent", "not found"), ("down", "Cannot reach"), ("huge", "16 MiB")]
)
def test_a_model_that_cannot_be_had_is_one_line(hub, name, cause):
    result = hub.plan(f"org/{name}")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "") and cause in line and f"org/{name}" in line


def test_the_listing_gives_the_weights_before_the_index_does(hub):
    assert json.loads(hub.plan("org/listed").stdout)["weights"] == {"size": 2**31, "estimated": False}


@pytest.mark.parametrize(
    ("name", "layers", "weights"),
    [("org/gguf:f16", 2, 576), ("org/gguf", 6, 1576), ("org/gguf/big/m-Q4_K_M-00002-of-00002.gguf", 6, 1576)],
)
def test_of_a_gguf_only_the_header_is_fetched(hub, name, layers, weights):
    report = json.loads(hub.plan(name).stdout)
    assert (len(report["cache_shapes"]), report["weights"]["size"]) == (layers, weights)
    assert hub.sent <= len(LONG_HEADER)


def test_a_gguf_that_the_hub_lacks_and_one_that_the_cache_has(hub, tmp_path):
    assert "no whole GGUF 'Q2_K'. Name another: 'big/m-Q4_K_M" in hub.plan("org/gguf:Q2_K").stderr
    cached = tmp_path / "hub/models--org--gguf"
    for path, data in (("refs/main", b"abc"), ("snapshots/abc/m-Q2_K.gguf", gguf_bytes())):
        (cached / path).parent.mkdir(parents=True)
        (cached / path).write_bytes(data)
    assert json.loads(hub.plan("org/gguf:Q2_K", HF_HUB_OFFLINE="1").stdout)["engine"] == "llama.cpp"
