#!/usr/bin/env bash
# Installs SGLang's official wheel, without its GPU libraries, in .venv-sglang. A finished one is reused.
# Usage: scripts/setup_sglang.sh [KVPACK_WHEEL]
set -euo pipefail

SGLANG=1.0.1
TORCH=2.13.0
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv-sglang
python=$venv/bin/python
recipe=$(cksum <"$0")

install() { "$venv/bin/uv" pip install --quiet --python "$python" --excludes "$venv/excludes.txt" "$@"; }

if [[ $(cat "$venv/finished" 2>/dev/null) != "$recipe" ]]; then
  [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
  # Hard links to the torch in .venv, if it is the same one, save unpacking it again.
  packages=$(cd "$venv" && echo lib/python3*/site-packages)
  for record in "$root/.venv/$packages/torch-$TORCH"*.dist-info; do
    if [[ -d $record && ! -d $venv/$packages/torch ]]; then
      parts=("$root/.venv/$packages"/{torch,torchgen,functorch} "$record")
      cp -Rl "${parts[@]}" "$venv/$packages" 2>/dev/null || cp -R "${parts[@]}" "$venv/$packages"
    fi
  done
  # pip, unlike uv, follows the configuration that leads to a CPU build. Everything after it must keep that torch.
  "$python" -m pip install --quiet --no-compile "torch==$TORCH" uv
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
