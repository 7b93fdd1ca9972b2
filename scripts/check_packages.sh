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
  env/bin/kvpack --version
  env/bin/python source/scripts/check_install.py >/dev/null
  env/bin/pip uninstall --quiet --yes kvpack
  echo "installs and runs: $package"
done
