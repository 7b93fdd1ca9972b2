"""What an installation promises: extras that can be left out, help on every command, and one pool of threads."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from kvpack.cli.main import COMMANDS, main
from kvpack.plumbing import extras

ROOT = Path(__file__).resolve().parents[1]
WITHOUT_TRANSFORMERS = """
import sys
from importlib import metadata
installed = metadata.version
metadata.version = lambda name: installed("not-installed" if name == "transformers" else name)
sys.modules["transformers"] = None
from kvpack.cli.main import main
for words in sys.argv[1:]:
    print(main(words.split()))
"""


def test_the_checked_range_of_transformers_is_the_declared_one():
    assert f'"transformers{extras.TRANSFORMERS_VERSIONS}"' in (ROOT / "pyproject.toml").read_text()


def test_an_old_transformers_is_named(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "4.57.0")
    with pytest.raises(ImportError, match=r"4\.57\.0 is installed"):
        extras.require_transformers()


def test_commands_that_run_a_model_say_what_to_install(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 256}'
    )
    commands = [
        "generate . --prompt Hello",
        "eval .",
        "bench .",
        "calibrate . --output c.json",
        "tune . --max-kl 0.01 --output p.json",
    ]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TRANSFORMERS, *commands], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["2"] * len(commands), done.stderr
    assert done.stderr.count("pip install 'transformers") == len(commands) and "Traceback" not in done.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_ends_with_an_example(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([command, "--help"])
    assert stopped.value.code == 0 and re.search(rf"example:\n +kvpack {command}\b", capsys.readouterr().out)


def test_the_kernels_run_on_the_threads_of_torch_alone():
    done = subprocess.run([sys.executable, ROOT / "scripts/check_install.py"], capture_output=True, text=True)
    assert done.returncode == 0 and "one thread" not in done.stderr, done.stderr
