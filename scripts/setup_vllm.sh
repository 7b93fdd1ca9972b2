#!/usr/bin/env bash
# Builds vLLM's official source release, without its compiled kernels, in .venv-vllm. A finished one is reused.
# Usage: scripts/setup_vllm.sh [KVPACK_WHEEL]
set -euo pipefail

VLLM=0.36.0
TORCHVISION=0.28.0
TRITON=3.7.1
NIXL=1.5.2
name=.venv-vllm
source "$(dirname "$0")/engine_venv.sh"

if [[ $(cat "$venv/finished" 2>/dev/null) != "$recipe" ]]; then
  create_with_torch
  # Triton's interpreter runs the kernels of vLLM's model runner. Models with images import torchvision, but none of
  # its compiled operators, which are built for CUDA. Without their registrations, it imports beside any torch.
  "$python" -m pip install --quiet --no-compile --no-deps "triton==$TRITON" "torchvision==$TORCHVISION"
  : >"$venv/$packages/torchvision/_meta_registrations.py"
  # vLLM pins a newer torch, and the others are in place or serve only media.
  printf '%s\n' torch torchvision torchaudio torchcodec triton >"$venv/excludes.txt"
  install "setuptools>=77,<81" setuptools-scm setuptools-rust wheel jinja2 packaging regex
  # With no Rust compiler, the build leaves out vLLM's optional second front end.
  VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$VLLM RUSTC=false CARGO=false \
    install --no-binary vllm --no-build-isolation-package vllm "vllm==$VLLM" pytest numba
  # For disaggregated prefill. It moves host memory without the CUDA libraries that it asks for.
  install --no-deps "nixl==$NIXL" "nixl-cu13==$NIXL"
  echo "$recipe" >"$venv/finished"
fi

if (($#)); then
  # Requirements that vLLM's own packages already meet, transformers among them, are left as they are.
  install --reinstall-package kvpack "$1"
fi
