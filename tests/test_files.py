import pytest

from kvpack.files import atomic_path, read_text

TEXT = "Une journée à Zürich.\nThe second line.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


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
