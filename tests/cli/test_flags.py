import os
import subprocess
import sys

import pytest

from kvpack.cli.main import COMMANDS, build_parser, main


def parsed(line):
    words = line.split() if isinstance(line, str) else line
    return vars(build_parser(words[0]).parse_args(words))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "generate -m M -p Hi -n 8 -t 1 --temp 0",
            "generate M --prompt Hi --max-new-tokens 8 --threads 1 --temperature 0",
        ),
        ("generate --model=M --max_model_len=32k -tp 2", "generate M --context 32768 --tensor-parallel-size 2"),
        ("generate M --max 8 --inter", "generate M --max-new-tokens 8 --interactive"),
        ("plan --model-path M --tp 2 --max-num-seqs 4 -c 8k", "plan M --tensor-parallel-size 2 --batch 4 --context 8k"),
        ("eval M --max-model-len 512 --kv_cache_dtype fp8", "eval M --context 512 --kv-cache-dtype fp8"),
        ("tune M --bits 4 -o plan.json", "tune M --bits 4 --output plan.json"),
        ("bench -m M --ctx-size 64 -t 1", "bench M --context 64 --threads 1"),
    ],
)
def test_the_engines_flags_work(theirs, ours):
    assert parsed(theirs) == parsed(ours)


def test_a_value_is_never_taken_for_a_flag():
    args = parsed(["generate", "-p", "-n=3 is a_flag", "--system=-p", "--", "-m"])
    assert (args["prompt"], args["system"], args["model"]) == ("-n=3 is a_flag", "-p", "-m")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("generate M -ctk q4_0", "Did you mean --kv-cache-dtype?"),
        ("generate M -ngl 99", "Did you mean --device?"),
        ("generate M --promt Hi", "Did you mean --prompt?"),
        ("generate M --max-output-tokens 5", "Did you mean --max-new-tokens?"),
        ("generate M --trust-remote-code", "never runs"),
        ("generate M --to 1", "could be --top-p or --top-k"),
        ("plan M --vram 24", "Did you mean --memory?"),
        ("plan M --max-modle-len 9", "Did you mean --context?"),
        ("eval M -f notes.txt", "Did you mean --text?"),
        ("calibrate M --save s.json", "Did you mean --output?"),
        ("methods --zebra", "no flag '--zebra'. See"),
        ("chat M", "`generate --interactive`"),
        ("bench --threads 1,999999", "at most"),
    ],
)
def test_an_unknown_flag_gets_the_nearest_in_one_line(capsys, line, advice):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    (message,) = capsys.readouterr().err.splitlines()
    assert advice in message


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits_80_columns(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert [line for line in capsys.readouterr().out.splitlines() if len(line) > 80] == []


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("methods >&-", 2, "stdout is closed"),
        ("generate M --prompt-file - <&-", 2, "stdin is closed"),
        ("generate M 2>&-", 2, ""),
        pytest.param(
            "methods >/dev/full", 2, "No space", marks=pytest.mark.skipif(sys.platform != "linux", reason="/dev/full")
        ),
    ],
)
def test_closed_and_full_streams(line, code, message):
    done = subprocess.run(["sh", "-c", f'"$0" -m kvpack {line}', sys.executable], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr and len(done.stderr.splitlines()) <= 1


def test_a_name_that_stdout_cannot_encode_is_escaped(tmp_path):
    (folder := tmp_path / "日本").mkdir()
    (folder / "config.json").write_text('{"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 64}')
    words = [sys.executable, "-m", "kvpack", "plan", folder, "--devices", "H100"]
    assert b"\\u65e5" in subprocess.check_output(words, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
