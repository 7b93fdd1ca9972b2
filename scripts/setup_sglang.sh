#!/usr/bin/env bash
# Installs SGLang's official wheel, without its GPU libraries, in .venv-sglang. A finished one is reused.
# Usage: scripts/setup_sglang.sh [KVPACK_WHEEL]
set -euo pipefail

SGLANG=1.0.1
name=.venv-sglang
source "$(dirname "$0")/engine_venv.sh"

if [[ $(cat "$venv/finished" 2>/dev/null) != "$recipe" ]]; then
  create_with_torch
  printf '%s\n' torch torchvision torchaudio triton >"$venv/excludes.txt"
  # SGLang requires CUDA packages and a newer torch. These are the requirements that it imports on a CPU.
  install transformers==5.19.0 openai==2.8.0 apache-tvm-ffi==0.1.11 aiohttp fastapi uvicorn uvloop msgspec meteorjson \
    psutil pybase64 pyzmq requests setproctitle pillow einops partial_json_parser prometheus-client python-multipart \
    xxhash sentencepiece loguru gguf jsonschema blake3 dill soundfile pytest
  install --no-deps "sglang==$SGLANG" xgrammar==0.2.9 compressed-tensors==0.18.0
  echo "$recipe" >"$venv/finished"
fi

if (($#)); then
  # Requirements that SGLang's own packages already meet, transformers among them, are left as they are.
  install --reinstall-package kvpack "$1"
fi
