"""What `kvpack serve --engine sglang` would start, which needs no SGLang."""

import json
import os
import shlex
from itertools import pairwise

import pytest
from support.configs import llama, run_command, write_checkpoint

from kvpack.cli.serving import sglang
from kvpack.cli.serving.launching import TRUST
from kvpack.cli.serving.sglang import MEETING
from kvpack.integrations.sglang.plugin import CALIBRATION

CONFIG = llama(max_position_embeddings=131072)
INNER = {MEETING, "SGLANG_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}


@pytest.fixture
def serve(tmp_path, capsys, monkeypatch):
    for name in INNER:
        monkeypatch.delenv(name, raising=False)

    def run(flags, config=CONFIG, devices="H100", gibibytes=1):
        write_checkpoint(tmp_path, config)
        index = {"metadata": {"total_size": gibibytes * 2**30}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        return run_command(capsys, "serve", tmp_path, "--engine", "sglang", "--devices", devices, *flags.split())

    return run


@pytest.fixture
def shown(serve):
    def run(flags="", **known):
        code, out, err = serve(f"{flags} --dry-run", **known)
        assert code == 0, err
        return shlex.split(out)

    return run


@pytest.fixture
def started(serve, monkeypatch, tmp_path):
    """The exit code, the log, and the words and variables of the process that would replace this one."""

    def run(flags, version="1.0.1", **known):
        calls = []
        monkeypatch.setattr(sglang, "is_installed", lambda: True)
        monkeypatch.setattr("importlib.metadata.version", lambda name: version)
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        monkeypatch.setattr(os, "execve", lambda program, *rest: calls.extend(rest))
        code, _, err = serve(flags, **known)
        return code, err, calls

    return run


def values(words, *flags):
    return [value for word, value in pairwise(words) if word in flags]


def variables(words):
    return {word.partition("=")[0] for word in words[: words.index("python")]}


def test_a_checkpoints_code_runs_only_if_the_user_says_so(serve, shown):
    own = CONFIG | {"model_type": "acme", "architectures": ["Acme"], "auto_map": {"AutoConfig": "acme.AcmeConfig"}}
    code, out, err = serve("--dry-run", own)
    assert (code, out) == (2, "") and f"pass {TRUST}" in err
    assert shown(TRUST, config=own).count(TRUST) == 1 and TRUST not in shown()


def test_every_socket_is_on_the_loopback_unless_the_user_says_otherwise(shown):
    assert variables(words := shown()) == INNER and values(words, "--host") == ["127.0.0.1"]
    assert variables(words := shown("--host 192.0.2.1")) == INNER and values(words, "--host") == ["192.0.2.1"]
    assert not variables(shown("--nnodes 2 --dist-init-addr 192.0.2.1:5000", devices="2xH100"))
    assert not variables(shown("--disaggregation-mode prefill --hicache-storage-backend file"))


def test_the_key_reaches_the_server_and_not_the_log(started):
    code, err, (words, environment) = started("--api-key sesame --admin-api-key cumin")
    assert not code and values(words, "--api-key", "--admin-api-key") == ["sesame", "cumin"]
    assert "sesame" not in err and "cumin" not in err
    assert os.stat(os.path.dirname(environment[MEETING].removeprefix("file://"))).st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [("--dp-size 8", [8]), ("--tp-size 4", [4]), ("--tp 4", [4]), ("-tp 2 --pp-size 2", [2, 2]), ("--tp-size 1", [1])],
)
def test_there_are_as_many_ranks_as_the_user_asked_for(serve, shown, flags, sizes):
    decided = json.loads(serve(f"{flags} --json", devices="8xH100")[1])
    assert sorted(size for name in sglang.SIZES if (size := decided[name]) > 1) == [size for size in sizes if size > 1]
    assert values(shown(flags, devices="8xH100"), *sglang.SIZES.values()) == list(map(str, sizes))


def test_fit_reads_the_context_and_the_batch(shown):
    def chosen(flags):
        return values(words := shown(f"--kv-cache-dtype fit {flags}"), "--kv-cache-dtype"), words

    assert chosen("--context-length 1k --max-running-requests 64")[0] == ["bf16"]
    assert chosen("--context-length 1k --max-running-requests 64 --mem-fraction-static 0.025")[0] != ["bf16"]
    name, words = chosen("--context-length 100k --max-running-requests 64")
    assert name != ["bf16"] and values(words, "--context-length", "--max-running-requests") == ["100k", "64"]


def test_a_config_file_reaches_the_plan_and_typed_flags_win(shown, tmp_path):
    (path := tmp_path / "flags.yaml").write_text("tp-size: 2\nkv_cache_dtype: pack4\nhost: 192.0.2.1\n")
    words = shown(f"--config {path}", devices="8xH100")
    assert values(words, "--kv-cache-dtype", "--tp-size", "--host") == ["pack4", "2"]
    assert values(shown(f"--config {path} -tp 1", devices="8xH100"), "--tp-size") == ["1"]


def test_float32_is_named_even_where_the_checkpoint_has_it(shown):
    assert values(shown("--dtype float32", config=llama(torch_dtype="float32"), devices="cpu"), "--dtype") == [
        "float32"
    ]


def test_a_calibration_file_reaches_the_plugin(shown, tmp_path):
    (path := tmp_path / "heads.safetensors").touch()
    assert f"{CALIBRATION}={path}" in shown(f"--kv-cache-dtype pack4 --calibration {path}")


@pytest.mark.parametrize(
    ("flags", "known", "cause"),
    [
        ("--context-length 1M", {}, "no context above the 131,072"),
        ("", {"gibibytes": 200}, "weights are larger"),
        ("--context-length 32K", {}, "32768, 32k or 32Ki, not '32K'"),
        ("--tp-size 0", {}, "--tp-size"),
        ("--api-key a b", {}, "one --api-key, not 2"),
        ("--calibration none.safetensors", {}, "kvpack's own formats"),
        ("--kv-cache-dtype pack4 --calibration none.safetensors", {}, "no calibration file"),
    ],
)
def test_what_would_fail_is_not_started(started, flags, known, cause):
    code, err, calls = started(flags, **known)
    assert (code, calls) == (2, []) and cause in err


def test_flags_that_the_plan_cannot_follow_may_lift_an_obstacle(shown):
    assert "--cpu-offload-gb" in shown("--cpu-offload-gb 150", gibibytes=200)


def test_an_untested_version_is_named_before_the_start(started):
    code, err, calls = started("", version="1.1.0")
    assert calls and "SGLang 1.1.0 is outside the tested range" in err
    code, err, calls = started("--kv-cache-dtype pack4", version="1.1.0")
    assert (code, calls) == (2, []) and "SGLang 1.1.0 is outside the tested range" in err
