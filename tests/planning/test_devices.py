import os
import sys

import pytest
from support.configs import LLAMA, llama, modelopt

import kvpack
from kvpack.planning import detection
from kvpack.planning.cards import _CARDS
from kvpack.planning.devices import parse_devices

FP8 = modelopt()


@pytest.mark.parametrize(
    ("text", "architecture", "gib"),
    [
        ("Tesla V100-SXM2-32GB", "sm_70", 32),
        ("Tesla V100S-PCIE-32GB", "sm_70", 32),
        ("tesla t4", "sm_75", 16),
        ("Quadro RTX 6000", "sm_75", 24),
        ("NVIDIA RTX 6000 Ada Generation", "sm_89", 48),
        ("NVIDIA RTX A6000", "sm_86", 48),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "sm_120", 96),
        ("NVIDIA A100 80GB PCIe", "sm_80", 80),
        ("a100_80g", "sm_80", 80),
        ("NVIDIA A10G", "sm_86", 24),
        ("NVIDIA H100 80GB HBM3", "sm_90", 80),
        ("NVIDIA H200 NVL", "sm_90", 141),
        ("NVIDIA GH200 480GB", "sm_90", 96),
        ("NVIDIA H20-3e", "sm_90", 141),
        ("NVIDIA GeForce RTX 2080 Ti", "sm_75", 11),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "sm_89", 16),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "sm_89", None),
        ("GPU 0: NVIDIA L40S (UUID: GPU-12ab-34)", "sm_89", 48),
        ("rtx3090", "sm_86", 24),
        ("5090", "sm_120", 32),
        ("7900xtx", "gfx1100", 24),
        ("AMD Radeon RX 7900 XTX", "gfx1100", 24),
        ("AMD Radeon PRO W7900", "gfx1100", 48),
        ("AMD Instinct MI300X OAM", "gfx942", 192),
        ("gfx90a:sramecc+:xnack-", "gfx90a", None),
        ("SM_90a", "sm_90", None),
        ("sm120", "sm_120", None),
        ("8.6", "sm_86", None),
    ],
)
def test_names(text, architecture, gib):
    for spelling, count in ((text, 1), (f"2x{text}", 2), (f" 3 X {text} ,", 3)):
        devices = parse_devices(spelling)
        assert [(device.architecture, device.memory) for device in devices] == [
            (architecture, gib and gib << 30)
        ] * count


def test_no_card_hides_another():
    for architecture, cards in _CARDS.items():
        for name, _, gib in (card.rpartition(" ") for card in cards.split(", ")):
            (device,) = parse_devices(name)
            assert (device.name, device.architecture, device.memory) == (name, architecture, int(gib) << 30)


def test_lists():
    for devices in ("2xV100,T4", "V100 x2; T4", ["2xv100", "t4"], ("V100", "V100,T4"), "V100\r\nV100\r\nT4\r\n"):
        assert [device.name for device in parse_devices(devices)] == ["V100", "V100", "T4"]


@pytest.mark.parametrize(
    ("devices", "cause"),
    [
        ("A1000000", "Unknown device 'A1000000'"),
        ("H1OO", "Unknown device"),
        ("2xRTX 4099", "Did you mean .*RTX 4090"),
        ("RTX 6000", "Did you mean"),  # three different cards go by this name
        ("sm_999", "Unknown device"),
        ("0xT4", "at least 1"),
        ("-1xT4", "Unknown device"),
        ("", "empty"),
        ([], "empty"),
        ("999999999999xT4", "limit of 1024"),
        ("T4," * 2000, "limit of 1024"),
    ],
)
def test_bad_devices(devices, cause):
    with pytest.raises(ValueError, match=cause):
        kvpack.plan(LLAMA, devices)


@pytest.mark.parametrize(
    ("devices", "options", "environment", "taking_part"),
    [
        ("A100,T4", {}, {}, "A100 T4"),
        ("A100,T4", {"tensor_parallel_size": 1}, {}, "A100"),
        ("2xA100,T4", {"tensor_parallel_size": 2}, {}, "A100 A100"),
        ("2xA100,T4", {"pipeline_parallel_size": 3}, {}, "A100 A100 T4"),
        ("3xA100,T4,V100", {"tensor_parallel_size": 2, "data_parallel_size": "2"}, {}, "A100 A100 A100 T4"),
        ("T4,A100", {}, {"LOCAL_RANK": "1"}, "A100"),
        ("T4,A100", {}, {"LOCAL_RANK": "-1"}, "T4 A100"),
        ("T4,A100", {"tensor_parallel_size": 1}, {"LOCAL_RANK": "1"}, "A100"),
        ("T4,A100", {"tensor_parallel_size": 2}, {"LOCAL_RANK": "1"}, "T4 A100"),
        ("T4,A100", {}, {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, "T4 A100"),
        ("A100", {}, {"LOCAL_RANK": "5"}, "A100"),
        ("A100,T4", {}, {"CUDA_VISIBLE_DEVICES": "0"}, "A100 T4"),  # the list is already of the visible ones
    ],
)
def test_participation(monkeypatch, devices, options, environment, taking_part):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    plan = kvpack.plan(FP8, devices, engine="vllm", **options)
    assert [device.split()[0] for device in plan.devices] == taking_part.split()
    assert plan.cache_dtype_from_checkpoint == ("T4" not in taking_part)
    assert plan.tensor_parallel_size * plan.pipeline_parallel_size * plan.data_parallel_size == len(plan.devices)


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (LLAMA, {"tensor_parallel_size": 16}, "needs 16 devices, but 8"),
        (LLAMA, {"tensor_parallel_size": 3}, r"32 attention heads. Sizes that fit: \[1, 2, 4, 8\]"),
        (llama(num_attention_heads=24, num_key_value_heads=3, head_dim=64), {"tensor_parallel_size": 2}, "3 KV heads"),
        (LLAMA, {"pipeline_parallel_size": 5}, "4 layers"),
        *[(LLAMA, {"data_parallel_size": size}, "whole number") for size in (0, -1, 1.5, True, "two", 10**400)],
    ],
)
def test_sizes_that_do_not_fit(config, options, cause):
    with pytest.raises(ValueError, match=cause):
        kvpack.plan(config, "8xA100", **options)


@pytest.mark.parametrize(("rank", "cause"), [("2", "LOCAL_RANK=2 needs device 2"), ("x", "LOCAL_RANK is 'x'")])
def test_a_bad_rank(monkeypatch, rank, cause):
    monkeypatch.setenv("LOCAL_RANK", rank)
    with pytest.raises(ValueError, match=cause):
        kvpack.plan(LLAMA, "2xA100")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    monkeypatch.setattr(detection, "AMD_TOPOLOGY", tmp_path / "nodes")
    return install


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "75 80"), ("1", "80"), ("1, 0", "80 75"), ("GPU-bb", "80"), ("1,7,0", "80"), ("", "cpu"), ("-1", "cpu")],
)
def test_detection_follows_cuda_visible_devices(nvidia_smi, monkeypatch, visible, expected):
    nvidia_smi("echo 'GPU-aa11, Tesla T4, 15360, 7.5'; echo 'GPU-bb22, NVIDIA Future, [N/A], 8.0'")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices, _ = detection.detect_devices()
    assert [device.architecture.removeprefix("sm_") for device in devices] == expected.split()


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")
def test_detection_with_an_old_or_broken_driver(nvidia_smi):
    nvidia_smi("case $1 in *compute_cap*) echo 'not a valid field'; exit 2;; esac; echo 'GPU-a, Tesla T4, 15360'")
    assert kvpack.plan(LLAMA).devices == ["Tesla T4 (sm_75)"]
    assert kvpack.plan(LLAMA, ["cuda:0"]).devices == ["Tesla T4 (sm_75)"]
    with pytest.raises(ValueError, match="no device 'cuda:1'"):
        kvpack.plan(LLAMA, "cuda:0,cuda:1")
    nvidia_smi("echo 'NVIDIA-SMI has failed'; exit 9")
    plan = kvpack.plan(LLAMA)
    assert plan.devices == ["cpu"] and "nvidia-smi" in plan.warnings[0]


def test_detection_of_amd_cards(tmp_path, monkeypatch):
    for node, version in enumerate((0, 90010, 90402, 110000)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    monkeypatch.setattr(detection, "AMD_TOPOLOGY", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert kvpack.plan(LLAMA).devices == ["gfx90a", "gfx942", "gfx1100"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert kvpack.plan(LLAMA).devices == ["gfx942"]
