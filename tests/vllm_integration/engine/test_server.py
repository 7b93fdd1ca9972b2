"""`kvpack serve` as users run it, under load from the openai client."""

import re
import time
from urllib.request import ProxyHandler, build_opener

import pytest
from engines import SMOL
from support.load import AT_ONCE, assert_each_keeps_to_its_context, kvpack_serve

pytestmark = [pytest.mark.real_model, pytest.mark.slow]

FLAGS = (
    "--devices cpu --kv-cache-dtype pack4 --dtype float32 --host 127.0.0.1 --enforce-eager --max-model-len 512 "
    f"--max-num-seqs {AT_ONCE} --kv-cache-memory-bytes 256M --block-size 64 --num-gpu-blocks-override 200"
)


def metric(address, name):
    with build_opener(ProxyHandler({})).open(f"{address}/metrics", timeout=600) as response:
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", response.read().decode(), re.MULTILINE)))


def test_two_hundred_requests_keep_to_their_own_context(tmp_path):
    apart = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with kvpack_serve(SMOL, FLAGS.split(), tmp_path / "log", "Application startup complete", apart) as (address, _):
        assert_each_keeps_to_its_context(address)
        while metric(address, "num_requests_running") + metric(address, "num_requests_waiting"):
            time.sleep(1)
        preemptions, hits = metric(address, "num_preemptions_total"), metric(address, "prefix_cache_hits_total")
        print(f"{preemptions} preemptions, {hits} tokens hit")
        assert preemptions > 0 and hits > 0 and metric(address, "kv_cache_usage_perc") == 0
