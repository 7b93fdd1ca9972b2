import json

import pytest

from kvpack.methods import CacheSpec, write_plan_file

SHAPES = [(8, 128, 128), None, (8, 128, 128)]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (" Pack4 / PACK4 ", "pack4"),
        ("pack4/pack2", "pack4/pack2"),
        ("pack3, 29 : INT8, 1:int8,0:int8,", "pack3,0-1:int8,29:int8"),
        ("fp8,0-2:half/fp8,1:fp16/fp8,3:fp8", "fp8_e4m3,0-2:float16/fp8_e4m3"),
    ],
)
def test_the_canonical_name(text, name):
    assert CacheSpec.parse(text).name == CacheSpec.parse(name).name == name


def test_layers():
    spec = CacheSpec.from_layers(["int8", "pack3", None, "pack3", "pack4/pack2"])
    assert spec == CacheSpec.parse("pack3,0:int8,4:pack4/pack2")
    assert [spec.for_layer(index).name for index in (0, 1, 4, 5)] == ["int8", "pack3", "pack4/pack2", "pack3"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Unknown KV cache"),
        ("pack4/", "Unknown KV cache"),
        ("pack4/pack2/int8", "KEYS/VALUES"),
        ("auto,0:int8", "stands alone"),
        ("0:int8", "begin with the default"),
        ("pack4,int8", "LAYERS:FORMAT"),
        ("pack4,-1:int8", "LAYERS:FORMAT"),
        ("pack4,3-1:int8", "backwards"),
        ("pack4,0-3:int8,2:fp8", "Layer 2 is given both"),
        ("pack4,0-999999999:int8", "limit of 4096"),
        ("absent.json", "no such file"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(ValueError, match=cause):
        CacheSpec.parse(text)


def test_a_plan_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("My Plan.JSON", "tuned", "pack2"):
        write_plan_file(name, "pack3,2:int8", SHAPES, {"kl": 0.004})
    assert json.loads((tmp_path / "tuned").read_text())["measured"] == {"kl": 0.004}
    assert CacheSpec.parse("pack2").name == "pack2"
    for source in ("My Plan.JSON", "tuned", tmp_path / "pack2"):
        spec = CacheSpec.parse(source)
        assert spec.name == "pack3,2:int8"
        spec.check_shapes(SHAPES)
    for other, cause in [(SHAPES * 2, "3 layers"), ([(4, 128, 128), *SHAPES[1:]], "layer 0 has 8 KV heads")]:
        with pytest.raises(ValueError, match=f"pack2' was made for another model.*{cause}"):
            spec.check_shapes(other)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 2}, "version 2, and this kvpack reads version 1"),
        ({"format_version": None}, "not a plan file"),
        ({"cache_shapes": [[8, 128]]}, "cache_shapes must"),
        ({"kv_cache_dtype": 4}, "expected text"),
        ({"kv_cache_dtype": "plan.json"}, "Unknown KV cache"),
    ],
)
def test_a_bad_plan_file_is_refused_by_name(tmp_path, changes, cause):
    write_plan_file(path := tmp_path / "plan.json", "pack4", SHAPES)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=cause) as refusal:
        CacheSpec.parse(path)
    assert str(path) in str(refusal.value)
