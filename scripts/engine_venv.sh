# What the scripts that set up an engine share. Source it with the environment's folder in $name.

TORCH=2.13.0
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/$name
python=$venv/bin/python
recipe=$(cat "$0" "${BASH_SOURCE[0]}" | cksum)

install() { "$venv/bin/uv" pip install --quiet --python "$python" --excludes "$venv/excludes.txt" "$@"; }

# Also sets $packages.
create_with_torch() {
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
}
