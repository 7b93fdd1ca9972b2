#!/usr/bin/env bash
# Installs the committed tree as a wheel, as an sdist and from a git URL, each in an empty environment outside the
# checkout, and runs a step on the native kernels there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" source
"$root/.venv/bin/python" -m build --outdir dist source >/dev/null
"${PYTHON:-python3}" -m venv env
for package in dist/*.whl dist/*.tar.gz "git+file://$root"; do
  env/bin/pip install --quiet -c "$root/requirements-dev.txt" "$package"
  env/bin/kvpack methods >/dev/null
  env/bin/python - <<'PYTHON'
import torch, kvpack
layer = kvpack.LayerCache("pack4", kv_heads=2, head_dim=64)
rows = torch.randn(1, 2, 300, 64)
layer.append(rows, rows)
wanted = torch.nn.functional.scaled_dot_product_attention(rows[:, :, -1:], *layer.dequantize())
assert layer.backend == "cpu" and (layer.attend(rows[:, :, -1:]) - wanted).norm() < 0.025 * wanted.norm()
assert kvpack.plan({"model_type": "llama"}, devices="A100").bytes_per_token > 0
PYTHON
  env/bin/pip uninstall --quiet --yes kvpack
  echo "installs and runs: $package"
done
