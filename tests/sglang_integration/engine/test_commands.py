"""What kvpack's other commands make, served by SGLang."""

import psutil
import pytest
import requests
from support.load import kvpack_serve
from support.sglang_server import error_of, in_main_environment, prompt_of, reference, serve
from support.sglang_twins import saved

from kvpack.integrations.sglang.plugin import CALIBRATION

PROMPT = prompt_of(400, seed=0)


def test_mix4(tmp_path):
    in_main_environment("support.mix_elsewhere", "measure", folder := saved("llama", tmp_path))
    errors = {}
    for name in ("mix4", "pack2"):
        with serve(folder, name) as server:
            errors[name] = error_of(reference(folder), PROMPT, server.generate(PROMPT, 40))
            assert ("Measuring the heads" in server.log) == (name != "mix4")
    assert errors["mix4"] < errors["pack2"] / 2


def test_a_latent_with_the_file_from_calibrate(tmp_path):
    folder, path = saved("deepseek_v3", tmp_path), tmp_path / "heads.json"
    in_main_environment("kvpack", "calibrate", folder, "--output", path, "--passages", 1, "--context", 256)
    with serve(folder, "pack8", {CALIBRATION: str(path)}) as server:
        assert error_of(reference(folder), PROMPT, server.generate(PROMPT)) < 0.05
        assert "Measuring the heads" not in server.log


@pytest.mark.slow
def test_kvpack_serve_keeps_two_replicas_on_the_loopback_behind_a_key(tmp_path):
    flags = "--engine sglang --devices 2xcpu --dp-size 2 --dtype float32 --api-key sesame --max-total-tokens 1024"
    flags += " --attention-backend torch_native --grammar-backend none --sleep-on-idle --watchdog-timeout 900"
    variables = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    folder, log = saved("llama", tmp_path), tmp_path / "log"
    with kvpack_serve(folder, flags.split(), log, "ready to roll", variables) as (url, process):
        family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
        sockets = [one for member in family for one in member.net_connections() if one.status == psutil.CONN_LISTEN]
        assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
        (session := requests.Session()).trust_env = False
        body = {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 1}}
        for key, code in (("sesame", 200), ("sesame", 200), ("cumin", 401)):
            reply = session.post(f"{url}/generate", json=body, headers={"Authorization": f"Bearer {key}"})
            assert reply.status_code == code
    assert "sesame" not in log.read_text()
