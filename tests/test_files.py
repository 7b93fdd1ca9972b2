import json
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import save_file

from kvpack.methods import write_plan_file
from kvpack.plumbing import file_kinds
from kvpack.plumbing.files import atomic_path, cache_folder, check_writable, read_text
from kvpack.plumbing.plotting import PICTURE_TYPES, figure

TEXT = "Une journée à Zürich.\nThe second line.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize("text", ["?!", "é", "", "😀 ┌──┬──┐ ±", "a+AGE-b ~{ab~}", "{}[]<>\x1b|~^" * 40], ids=ascii)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_that_looks_like_another_encoding_is_read_as_it_is(tmp_path, text, encoding):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize(("text", "encoding"), [("café", "cp1252"), ("Это", "cp1251"), ("猫である。", "shift_jis")])
def test_a_code_page_is_refused_with_its_line_and_never_guessed(tmp_path, text, encoding):
    (tmp_path / "text").write_bytes(f"one\ntwo\n{text}".encode(encoding))
    with pytest.raises(ValueError, match=r"is not UTF-8 text: line 3 has the byte 0x.*iconv"):
        read_text(tmp_path / "text")


@pytest.mark.parametrize(("data", "message"), [(b"x" * 101, "larger than"), (b"\0\0\0\0" * 9, "binary")])
def test_files_that_are_no_text_are_refused(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "text", max_bytes=100)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (target := tmp_path / "plan.json").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(target) as temporary:
        temporary.write_text("ne")
        raise KeyboardInterrupt
    assert target.read_text() == "old" and list(tmp_path.iterdir()) == [target]


KINDS = ("PLAN", "CALIBRATION", "SAVED_CACHE", "PLOT")


def test_a_file_is_replaced_only_by_its_own_kind(tmp_path):
    from PIL import Image

    weight = {"weight": torch.ones(3)}
    write_plan_file(tmp_path / "PLAN.json", "pack4", [(1, 32, 32)])
    (tmp_path / "PLAN.utf16").write_bytes((tmp_path / "PLAN.json").read_text().encode("utf-16"))
    (tmp_path / "CALIBRATION.json").write_text(json.dumps({"format_version": 1, "kv_cache": {}, "layers": []}))
    save_file(weight, tmp_path / "CALIBRATION.safetensors", {file_kinds.CALIBRATION_KEY: "{}"})
    save_file(weight, tmp_path / "SAVED_CACHE.kv", {"format": file_kinds.CACHE_FORMAT})
    (tmp_path / "SAVED_CACHE.cut").write_bytes((tmp_path / "SAVED_CACHE.kv").read_bytes()[:-5])
    for suffix in PICTURE_TYPES:
        with figure(tmp_path / f"PLOT.{suffix}"):
            pass
        if suffix == "svg":
            ElementTree.parse(tmp_path / "PLOT.svg")
        elif suffix != "pdf":
            Image.open(tmp_path / f"PLOT.{suffix}").load()
    save_file(weight, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text('{"model_type": "llama", "kv_cache_dtype": "fp8"}')
    (tmp_path / "notes.svg").write_text("How to use Matplotlib")
    (tmp_path / "paper.pdf").write_bytes(b"%PDF-1.4\n/Creator (Matplotlib)")
    for suffix in ("png", "jpg", "webp"):
        Image.new("RGB", (4, 4)).save(tmp_path / f"photo.{suffix}")

    for path in sorted(tmp_path.iterdir()):
        for name in KINDS:
            if name == path.stem:
                check_writable(path, getattr(file_kinds, name))
            else:
                with pytest.raises(ValueError, match="would be lost"), atomic_path(path, getattr(file_kinds, name)):
                    pytest.fail(f"{name} may replace {path.name}")


def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path):
    (target := tmp_path / "plan.json").touch(0o640)
    (link := tmp_path / "link").symlink_to(target)
    write_plan_file(link, "pack4", [])
    assert link.is_symlink() and "pack4" in target.read_text() and target.stat().st_mode & 0o777 == 0o640


def test_a_trailing_slash_means_a_folder(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        check_writable(f"{tmp_path}/new/")


def test_a_killed_write_leaves_the_old_file_and_no_hidden_copy(tmp_path):
    (target := tmp_path / "doc.kv").write_text("old")
    program = """
import os, signal, sys
from kvpack.plumbing.files import atomic_path
with atomic_path(sys.argv[1]) as temporary:
    temporary.write_text("private")
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", program, target]).returncode == -signal.SIGKILL
    [left] = set(tmp_path.iterdir()) - {target}
    assert target.read_text() == "old" and left.name.startswith("doc.kv.partial-") and not left.stat().st_mode & 0o77


def test_a_write_leaves_another_one_in_progress_alone(tmp_path):
    with atomic_path(tmp_path / "file") as slow:
        slow.write_text("slow")
        with atomic_path(tmp_path / "file") as quick:
            quick.write_text("quick")
    assert (tmp_path / "file").read_text() == "slow"


def test_a_failed_write_names_the_users_path(tmp_path):
    with pytest.raises(OSError, match=r"Cannot write '.*/scales'"), atomic_path(tmp_path / "scales") as temporary:
        save_file({"scale": torch.ones(1)}, temporary / "nowhere")


def test_the_cache_folder(tmp_path, monkeypatch):
    assert "kvpack-tests-" in cache_folder().name
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("KVPACK_CACHE_DIR", "~/mine")
    assert cache_folder() == tmp_path / "mine"
    monkeypatch.setenv("KVPACK_CACHE_DIR", "")
    assert cache_folder().is_relative_to(tmp_path) and cache_folder().name == "kvpack"
