"""What the plan says of SGLang with the plugin, which needs no SGLang."""

import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.configs import LLAMA, MLA, modelopt

import kvpack
from kvpack.integrations.sglang import register
from kvpack.planning.engines.sglang_pack import EXACT_SHARE, divide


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


@given(st.integers(2**26, 2**36), st.integers(2**10, 2**22), st.integers(1, 2**24), st.none() | st.integers(64, 10**6))
def test_a_division_stays_within_the_budget_and_wastes_less_than_a_page(budget, page, request_bytes, limit):
    tokens, requests = divide(budget, page, request_bytes, limit, None)
    used = (tokens // 64 + 1) * page + (requests + 1) * request_bytes
    assert used <= budget and (used + page > budget or tokens == limit // 64 * 64)
    assert requests == 1 or (requests + 1) * request_bytes <= budget * EXACT_SHARE


def test_too_many_requests_for_the_memory_are_refused():
    with pytest.raises(ValueError, match="Lower --max-running-requests"):
        divide(2**30, 2**20, 2**24, None, 64)


def test_a_plugin_that_cannot_load_only_warns(caplog, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: 1 // 0)
    with caplog.at_level(logging.WARNING):
        register()
    assert "kvpack is off: it failed to load (ZeroDivisionError" in caplog.text
