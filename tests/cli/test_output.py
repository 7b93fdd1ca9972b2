import pytest

from kvpack.cli.console.output import print_table, print_text

HEADERS = ["format", "sequences that fit", "mean KL", "", "tokens that fit", "bytes per token", "stored as"]
ROWS = [
    ["pack4", "1,234,567", "0.00123", "(0.00111, 0.00135)", "123,456,789", "65,536", "rotated 4-bit codes " * 4],
    ["fp8_e4m3", "7", "0.0456", "(0.0401, 0.0502)", "98,765", "131,072", "floats"],
]


@pytest.mark.parametrize("width", [None, 50, 80, 120, 300])
def test_a_table_fits_and_loses_nothing(capsys, monkeypatch, width):
    if width:
        monkeypatch.setenv("COLUMNS", str(width))
    print_table(HEADERS, ROWS, left=(0, 3, 6))
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= (width or 80)
    for word in " ".join(cell for row in (HEADERS, *ROWS) for cell in row).split():
        assert word in out.split()
    assert any(line.startswith("pack4") and "0.00123  (0.00111, 0.00135)" in line for line in out.splitlines())
    assert (len(out.splitlines()) == 4) == (width == 300)


def test_prose_is_wrapped_only_where_a_width_is_known(capsys, monkeypatch):
    print_text("word " * 30, "note  ")
    assert capsys.readouterr().out.count("\n") == 1
    monkeypatch.setenv("COLUMNS", "80")
    print_text("word " * 30, "note  ")
    first, second = capsys.readouterr().out.splitlines()
    assert len(first) <= 80 and second.startswith("      word")
