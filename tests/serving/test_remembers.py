"""Quantized servers, and `--prompt-cache` across their restarts."""

import random
import string

import psutil
import pytest
from support.configs import run_command
from support.endpoint import Server, saved_model, serving
from support.load import kvpack_serve

PROMPT = "".join(random.Random(0).choices(string.ascii_letters, k=2500))
WIDE = {"num_hidden_layers": 2, "max_position_embeddings": 4096}


def asked(server, prompt=PROMPT):
    result = server.complete(prompt)
    return result.usage.prompt_tokens_details.cached_tokens, result.choices[0].text


def test_a_prompt_outlives_a_killed_server(tmp_path):
    model, folder = saved_model(tmp_path / "model", head_dim=64, **WIDE), tmp_path / "prompts"
    flags = ["--kv-cache-dtype", "pack4", "--prompt-cache", str(folder)]
    with kvpack_serve(model, flags, tmp_path / "log", "Uvicorn running") as (address, process):
        listening = (each.laddr.ip for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN")
        assert set(listening) == {"127.0.0.1"}
        server = Server(int(address.rpartition(":")[2]), model)
        assert asked(server)[0] == 0
        from_memory = asked(server)
    assert "this is transformers' server" in (tmp_path / "log").read_text()
    assert 8 * sum(file.stat().st_size for file in folder.iterdir()) <= 5.5 * len(PROMPT) * 2 * 2 * 2 * 64
    with serving(model, *flags) as server:
        assert asked(server, PROMPT[:1300] + "?" * 200)[0] == 1280
        assert asked(server) == from_memory and from_memory[0] == 2432


@pytest.mark.parametrize(
    ("family", "flags", "least"),
    [("llama", ["mix4"], 2432), ("llama", ["pack4", "--no-continuous-batching"], 2468), ("falcon_h1", ["pack4"], 2468)],
)
def test_a_restart_gives_the_answer_of_a_hit_and_damage_costs_only_time(tmp_path, family, flags, least):
    model, folder = saved_model(tmp_path / "model", family, **WIDE), tmp_path / "prompts"
    flags = ["--prompt-cache", folder, "--kv-cache-dtype", *flags]
    with serving(model, *flags) as server:
        cold, from_memory = asked(server), asked(server)
        assert server.metrics()["cache_bytes"] < server.metrics()["cache_bytes_16bit"]
    with serving(model, *flags) as server:
        assert asked(server) == from_memory and from_memory[0] == least
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    with serving(model, *flags) as server:
        assert asked(server) == cold


def test_other_weights_and_other_formats_share_a_folder_but_no_prompt(tmp_path):
    for seed, name, cached in ((0, "pack4", 0), (1, "pack4", 0), (0, "pack3", 0), (0, "pack4", 192)):
        model = saved_model(tmp_path / "model", seed=seed, **WIDE)
        with serving(model, "--kv-cache-dtype", name, "--prompt-cache", tmp_path / "prompts") as server:
            assert asked(server, PROMPT[:300])[0] == cached


def test_a_latent_model_is_served_with_its_calibration_file(tmp_path, capsys, caplog):
    model, file = saved_model(tmp_path / "model", "deepseek_v3"), tmp_path / "heads.json"
    assert run_command(capsys, "calibrate", model, "--context", "256", "--passages", "2", "--output", str(file))[0] == 0
    with serving(model, "--kv-cache-dtype", "float32") as server:
        exact = server.text(PROMPT[:300], 3)
    caplog.set_level("INFO", "kvpack")
    with serving(model, "--kv-cache-dtype", "pack8", "--calibration", file) as server:
        assert [server.text(PROMPT[:300], 3) for _ in range(2)] == [exact] * 2
    assert "Measuring the heads" not in caplog.text and "one request at a time" not in caplog.text
