#!/bin/sh
# Builds kvpack against one torch and one transformers in a throwaway environment, and runs the tests that meet them.
#
#     scripts/test_versions.sh 2.6.0 5.24.1 [pytest arguments]
#
# PYTHON names the interpreter. If it already has that torch, as a conda environment may, none is downloaded.
set -eu
[ $# -ge 2 ] || { echo "usage: $0 TORCH_VERSION TRANSFORMERS_VERSION [pytest arguments]" >&2; exit 2; }
torch=$1 transformers=$2
shift 2
cd "$(dirname "$0")/.."

environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT
"${PYTHON:-python3}" -m venv --system-site-packages "$environment"
python=$environment/bin/python
"$python" -m pip install --quiet "torch==$torch.*" "transformers==$transformers" pytest hypothesis .
"$python" -c 'import sys, torch, transformers
print("Python", sys.version.split()[0], "torch", torch.__version__, "transformers", transformers.__version__)'
"$python" -m pytest tests/transformers_integration "$@"
