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

FILES = {
    "config.json": LLAMA,
    "hf_quant_config.json": sidecar(),
    "model.safetensors.index.json": {"metadata": {"total_size": 5 * 2**30}},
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
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked = set()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    local = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}

    def plan(name, **more):
        command = [sys.executable, "-m", "kvpack", "plan", name, "--devices", "H100", "--json"]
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
