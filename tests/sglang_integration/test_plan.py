"""What the plan says of SGLang with the plugin, which needs no SGLang."""

import logging
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.configs import LLAMA, MLA, modelopt

import kvpack
from kvpack.integrations.sglang import register
from kvpack.methods import LayerFormat
from kvpack.methods.pages import pages_for
from kvpack.planning.capacity import KEPT_SINKS, Share, exact_bytes, page_bytes, window_pages
from kvpack.planning.engines.sglang_pack import divide, pool_bytes
from kvpack.planning.model.layers import LayerGeometry


@pytest.mark.parametrize(("config", "name"), [(LLAMA, "pack4"), (LLAMA, "mix4"), (MLA, "pack4")])
def test_our_formats_need_only_their_name(config, name):
    plan = kvpack.plan(config, "2xH100", name, "sglang")
    assert (plan.backend, plan.engine_args) == ("kvpack", ["--kv-cache-dtype", name, "--tp-size", "2"])


@pytest.mark.parametrize("size", ["pipeline_parallel_size", "data_parallel_size"])
def test_only_tensor_parallelism_is_accepted(size):
    with pytest.raises(ValueError, match="pipeline or data parallelism"):
        kvpack.plan(LLAMA, "2xH100", "pack4", "sglang", **{size: 2})


@pytest.mark.parametrize(("devices", "name"), [("T4", "auto"), ("A100,V100", "auto"), ("H100", "float16")])
def test_a_float16_cache_beside_a_directive_comes_from_the_plugin(devices, name):
    plan = kvpack.plan(modelopt(), devices, name, "sglang", dtype="float16")
    assert (plan.kv_cache_dtype, plan.environment) == ("float16", {"KVPACK_SGLANG_POLICY": "unquantized"})


def share_of(full, sliding=0, name="pack4", window=128):
    """With the heads of Qwen3-8B, which has 36 full layers."""
    layer, stored = LayerGeometry("full", 32, 8, 128, 128), LayerFormat.parse(name)
    counts = {(layer, stored): full, (replace(layer, kind="sliding", window=window), stored): sliding}
    return Share({kind: count for kind, count in counts.items() if count})


SHARES = st.builds(share_of, st.integers(1, 40), st.integers(0, 40), st.sampled_from(["pack2", "pack4", "int8"]))


@given(SHARES, st.integers(2**28, 2**36))
def test_a_division_stays_within_the_budget_and_wastes_less_than_a_page(share, budget):
    tokens, window_tokens, requests = divide(share, "bfloat16", budget)
    used = page = 0
    for (layer, stored), count in share.layers.items():
        page += count * page_bytes(layer, stored)
        used += count * page_bytes(layer, stored) * ((window_tokens if layer.window else tokens) // 64 + 1)
        used += count * exact_bytes(layer, stored, "bfloat16", (requests + 1) * 132 + 4 * KEPT_SINKS)
    assert budget - 2 * page < used <= budget


@given(SHARES, st.integers(1, 2**17), st.integers(1, 300))
def test_the_budget_that_the_plan_asks_for_is_the_least_that_holds_its_requests(share, context, batch):
    def holds(budget):
        tokens, window_tokens, _ = divide(share, "bfloat16", budget, requests=batch)
        windows = [window_pages(layer, context) for layer, _ in share.layers if layer.window]
        return tokens // 64 >= batch * pages_for(context) and all(window_tokens // 64 >= batch * n for n in windows)

    assert holds(least := pool_bytes(share, "bfloat16", context, batch))
    with suppress(ValueError):
        assert not holds(least - 2)


@pytest.mark.parametrize("gibibytes", [4, 57])
def test_by_default_no_fewer_requests_run_than_in_16_bits(gibibytes):
    plain = gibibytes * 2**30 // (36 * 8 * 256 * 2)
    tokens, _, requests = divide(share_of(36), "bfloat16", gibibytes * 2**30)
    assert requests == plain // 1024 and tokens > 3.25 * plain


def test_too_many_requests_for_the_memory_are_refused():
    with pytest.raises(ValueError, match="Lower --max-running-requests"):
        divide(share_of(36), "bfloat16", 2**30, requests=64)


def test_a_model_with_images_is_served_on_text():
    plan = kvpack.plan({"text_config": LLAMA, "vision_config": {"depth": 1}}, "H100", "pack4", "sglang", log=False)
    assert "With pack4, SGLang serves this model on text alone." in plan.warnings


def test_a_plugin_that_cannot_load_only_warns(caplog, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: 1 // 0)
    with caplog.at_level(logging.WARNING):
        register()
    assert "kvpack is off: it failed to load (ZeroDivisionError" in caplog.text
