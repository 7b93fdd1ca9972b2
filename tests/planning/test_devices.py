from types import SimpleNamespace

import pynvml
import pytest
from support.configs import LLAMA, llama, modelopt

import kvpack
from kvpack.planning.hardware import detection
from kvpack.planning.hardware.cards import _CARDS
from kvpack.planning.hardware.devices import parse_devices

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
        ("NVIDIA CMP 170HX", "sm_80", 8),
        ("RTX 6000 PRO", "sm_120", 96),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", "sm_80", 40),
        ("H100 1g.10gb+me", "sm_90", 10),
        ("NVIDIA H200 MIG 1c.2g.35gb", "sm_90", 35),
        ("NVIDIA A10-12Q", "sm_86", 12),
        ("GRID A100D-40C", "sm_80", 40),
        ("GRID V100DX-16Q", "sm_70", 16),
        ("GRID RTX6000-24Q", "sm_75", 24),
        ("NVIDIA RTX6000-Ada-48Q", "sm_89", 48),
        ("NVIDIA H100XM-3-40C", "sm_90", 40),
        ("NVIDIA L40S-48C", "sm_89", 48),
        ("NVIDIA RTX Pro 6000 Blackwell DC-48Q", "sm_120", 48),
        ("Orin (nvgpu)", "sm_87", 8),
        ("NVIDIA Jetson AGX Orin 64GB Developer Kit", "sm_87", 64),
        ("Jetson Xavier NX", "sm_72", 8),
        ("Jetson Nano", "sm_53", 4),
        ("M3", "cpu", 8),
        ("Apple M4 Max 128GB", "cpu", 128),
        ("MacBook Pro M2 pro", "cpu", 16),
        ("m9 ultra", "cpu", None),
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


def test_an_apple_chip_runs_the_neon_kernels_in_its_own_memory(monkeypatch):
    monkeypatch.setenv("KVPACK_CPU_ISA", "portable")
    plan = kvpack.plan(FP8, "M3 Max", context=1000)
    assert (plan.backend, plan.kv_cache_dtype, plan.comparison.memory_bytes) == ("cpu", "fp8_e4m3", 36 << 30)
    assert any("neon" in reason for reason in plan.reasons)


def card(uuid, name, capability, gib, slices=()):
    return SimpleNamespace(uuid=uuid, name=name, capability=capability, gib=gib, slices=slices)


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    """Makes the real binding answer for some made-up cards, or fail with an error code."""

    def fail(code):
        raise pynvml.NVMLError(code)

    def install(*cards, error=None):
        lacking = pynvml.NVML_ERROR_NOT_SUPPORTED
        answers = {
            "Init": lambda: error and fail(error),
            "Shutdown": lambda: None,
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": cards.__getitem__,
            "DeviceGetUUID": lambda one: one.uuid,
            "DeviceGetName": lambda one: one.name,
            "DeviceGetCudaComputeCapability": lambda one: one.capability,
            "DeviceGetMemoryInfo": lambda one: SimpleNamespace(total=one.gib << 30) if one.gib else fail(lacking),
            "DeviceGetMigMode": lambda one: [1, 1] if one.slices else fail(lacking),
            "DeviceGetMaxMigDeviceCount": lambda one: len(one.slices),
            "DeviceGetMigDeviceHandleByIndex": lambda one, i: one.slices[i] or fail(pynvml.NVML_ERROR_NOT_FOUND),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", answer)

    monkeypatch.setattr(detection, "AMD_TOPOLOGY", tmp_path / "nodes")
    monkeypatch.setattr(detection, "BOARD_NAME", tmp_path / "model")
    return install


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "75 80"), ("1", "80"), ("1, 0", "80 75"), ("GPU-bb", "80"), ("1,7,0", "80"), ("", "cpu"), ("-1", "cpu")],
)
def test_detection_follows_cuda_visible_devices(nvml, monkeypatch, visible, expected):
    nvml(card("GPU-aa11", "Tesla T4", (7, 5), 15), card("GPU-bb22", "NVIDIA Future", (8, 0), 40))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    devices, _ = detection.detect_devices()
    assert [device.architecture.removeprefix("sm_") for device in devices] == expected.split()


@pytest.mark.parametrize(("visible", "gib"), [("0", 10), ("MIG-bb", 40), ("MIG-bb,MIG-aa", 40)])
def test_a_mig_slice_has_its_own_memory(nvml, monkeypatch, visible, gib):
    slices = (None, card("MIG-aa", "H100 MIG 1g.10gb", None, 10), card("MIG-bb", "H100 MIG 3g.40gb", None, 40))
    nvml(card("GPU-aa", "H100", (9, 0), 80, slices))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [(device.architecture, device.memory) for device in detection.detect_devices()[0]] == [("sm_90", gib << 30)]


def test_a_jetson_shares_the_host_s_memory_with_or_without_nvml(nvml):
    nvml(card("GPU-aa", "Orin (nvgpu)", (8, 7), None))
    found = detection.detect_devices()[0]
    nvml(error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    detection.BOARD_NAME.write_text("NVIDIA Jetson Orin Nano Developer Kit\0")
    found += detection.detect_devices()[0]
    assert [(device.architecture, device.memory) for device in found] == [("sm_87", detection.host_memory())] * 2


def test_a_broken_driver_is_a_warning_and_no_driver_is_none(nvml):
    nvml(error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    plan = kvpack.plan(LLAMA)
    assert plan.devices == ["cpu"] and "Driver Not Loaded" in plan.warnings[0]
    nvml(error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert detection.detect_devices()[1] == []


def test_cards_that_are_named_by_number_reach_the_command(nvml, monkeypatch):
    nvml(*(card(f"GPU-{index}", "L4", (8, 9), 24) for index in range(4)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,2,1")
    ours, vllm, sglang = (kvpack.plan(LLAMA, "cuda:1,cuda:2", engine=name) for name in ("kvpack", "vllm", "sglang"))
    assert "--device cuda:1,cuda:2" in " ".join(ours.command) and vllm.command[-2:] == ["--device-ids", "1,2"]
    assert sglang.environment == {"CUDA_VISIBLE_DEVICES": "2,1"}
    with pytest.raises(ValueError, match="no device 'cuda:3'"):
        kvpack.plan(LLAMA, "cuda:0,cuda:3")


def test_a_container_s_limit_caps_the_host_s_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(detection, "MEMORY_LIMITS", [tmp_path / "none", tmp_path / "limit"])
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "limit").write_text(f"{2**28}\n")
    assert kvpack.plan(LLAMA, "cpu", compare=True).comparison.memory_bytes == 2**28


def test_detection_of_amd_cards(nvml, tmp_path, monkeypatch):
    for node, version in enumerate((0, 90010, 90402, 110000)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    monkeypatch.setattr(detection, "AMD_TOPOLOGY", tmp_path)
    nvml()
    assert kvpack.plan(LLAMA).devices == ["gfx90a", "gfx942", "gfx1100"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert kvpack.plan(LLAMA).devices == ["gfx942"]
