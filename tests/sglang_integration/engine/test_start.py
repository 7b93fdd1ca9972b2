"""What the plugin decides while SGLang starts: the policy, the refusals, and what it does when it cannot work."""

import json
from importlib import metadata
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support.configs import compressed
from support.measuring import LAYERS, save_with_tokenizer, small_model
from support.sglang_server import DidNotStart, error_of, prompt_of, reference, serve
from support.tiny_models import tiny_model
from torch import tensor

from kvpack.planning.engines.sglang_pack import SWITCH
from kvpack.planning.hardware.devices import parse_devices

PROMPT = prompt_of(40, seed=0)
STOCK = {"attention_backend": "torch_native"}
#: With heads of another size, or in float32, no card would have a backend for FP8.
SIZES = {"max_position_embeddings": 1024, "head_dim": 64}
#: How SGLang stops on this CPU once it has chosen FP8.
CHOSE_FP8 = "CPU FP8 KV cache requires"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_with_tokenizer(small_model(**SIZES), tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def asks_for_fp8(tmp_path_factory):
    folder = Path(save_with_tokenizer(small_model(**SIZES), tmp_path_factory.mktemp("fp8")))
    config = compressed(json.loads((folder / "config.json").read_text()))
    config["quantization_config"] |= {"config_groups": {}, "format": "dense", "ignore": ["re:.*_proj", "lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))
    scales = {f"model.layers.{index}.self_attn.{side}_scale": tensor(0.02) for index in range(LAYERS) for side in "kv"}
    save_file(load_file(folder / "model.safetensors") | scales, folder / "model.safetensors")
    return str(folder)


def on_cards(names):
    """Each rank takes its CPU for the card of its number."""

    def prepare():
        from kvpack.integrations.sglang import policy

        policy._own_device = lambda runner: parse_devices(names)[runner.gpu_id]

    return prepare


def fails(*args, **options):
    with pytest.raises(DidNotStart) as caught, serve(*args, **options) as server:
        print(server.log)
    return str(caught.value)


@pytest.mark.parametrize(
    ("cards", "ranks"),
    [("A100,T4", 2), *(pytest.param(cards, 1, marks=pytest.mark.slow) for cards in ("V100", "T4"))],
)
def test_a_directive_is_dropped_on_old_cards_with_one_line(plain, asks_for_fp8, cards, ranks):
    with serve(asks_for_fp8, "auto", prepare=on_cards(cards), tp_size=ranks, dtype="float16", **STOCK) as server:
        assert server.log.count("kvpack: Ignoring the checkpoint's fp8_e4m3") == 1
        assert "older than Ampere" in server.log and server.log.count("allocated. dtype: torch.float16") == ranks
        assert error_of(reference(plain), PROMPT, server.generate(PROMPT)) < 0.03


@pytest.mark.parametrize(
    ("cards", "name", "switch"),
    [
        ("A100,T4", "auto", ""),
        pytest.param("T4", "fp8_e4m3", "", marks=pytest.mark.slow),
        pytest.param("T4", "auto", "off", marks=pytest.mark.slow),
    ],
)
def test_fp8_stays_beside_an_unused_old_card_and_when_it_is_asked_for(asks_for_fp8, cards, name, switch):
    log = fails(asks_for_fp8, name, {SWITCH: switch}, prepare=on_cards(cards), dtype="float16", **STOCK)
    assert CHOSE_FP8 in log and "kvpack: Ignoring" not in log and "kvpack leaves" not in log


@pytest.mark.slow
def test_the_switch_drops_a_directive_on_any_card(asks_for_fp8):
    with serve(
        asks_for_fp8, "auto", {SWITCH: "unquantized"}, prepare=on_cards("H100"), dtype="float16", **STOCK
    ) as server:
        assert f"as {SWITCH} asks" in server.log


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("pack4", {"speculative_algorithm": "NGRAM"}, "speculative decoding"),
        ("pack4", {"enable_lora": True, "page_size": 16}, "--enable-lora; --page-size 16"),
        ("pack4", {"tp_size": 2, "ep_size": 2}, "--ep-size 2"),
        ("pack4", {"hicache_storage_backend": "nixl"}, "nixl (only with file)"),
        ("pack4", {"pp_size": 2, **STOCK}, "--pp-size 2; --attention-backend torch_native"),
        ("mix4", {}, "Run `kvpack tune`"),
        ("float16", {"dtype": "float16"}, "Pass: --kv-cache-dtype auto"),
        ("pack44", {}, "invalid choice: 'pack44'"),
    ],
)
def test_refusals_come_before_the_weights(plain, name, options, cause):
    log = fails(plain, name, **options)
    assert cause in log and "Load weight" not in log


def test_a_family_that_has_not_run_is_refused_by_name(tmp_path):
    assert "recurrent layers in jamba models" in fails(save_with_tokenizer(tiny_model("jamba"), tmp_path), "pack4")


def with_a_failed_kernel():
    from sglang.srt.model_executor import model_runner

    from kvpack.served import ServedCache

    def capture(**options):
        print("captures decoding:", options["capture_decode_cuda_graph"])
        return stock(**options)

    stock, model_runner.capture_cuda_graphs = model_runner.capture_cuda_graphs, capture
    ServedCache.warm_up = lambda self: False


def test_a_kernel_that_fails_its_check_turns_decoding_graphs_off(plain):
    with serve(plain, "pack8", prepare=with_a_failed_kernel) as server:
        assert "without CUDA graphs" in server.log and "captures decoding: False" in server.log


def another_version():
    version = metadata.version
    metadata.version = lambda name: "1.1.0" if name == "sglang" else version(name)


def a_renamed_parameter():
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator

    stock = KVCacheConfigurator._resolve_memory_pool_config
    KVCacheConfigurator._resolve_memory_pool_config = lambda self, memory: stock(self, memory)


@pytest.mark.parametrize(
    ("change", "cause"), [(another_version, "outside the tested range"), (a_renamed_parameter, "takes no pre_model")]
)
def test_a_plugin_that_is_off_says_why_and_its_formats_are_refused(plain, change, cause):
    log = fails(plain, "pack4", prepare=change)
    assert "kvpack is off" in log and cause in log and "invalid choice: 'pack4'" in log


@pytest.mark.slow
def test_sglang_serves_without_a_plugin_that_is_off(plain):
    with serve(plain, "auto", prepare=a_renamed_parameter, **STOCK) as server:
        assert error_of(reference(plain), PROMPT, server.generate(PROMPT)) < 1e-3
