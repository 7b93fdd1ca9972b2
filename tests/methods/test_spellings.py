import pytest

import kvpack


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        *[(typed, "pack4") for typed in ("Q4", "4bit", "4", "4-bit", "kv4", "pakc4", "q4_0")],
        *[
            ("Q6", "pack6"),
            ("q5_1", "pack5"),
            ("int3", "pack3"),
            ("Q8", "pack8"),
            ("pack7", "pack8"),
            ("1bit", "pack2"),
        ],
        *[("16", "bfloat16"), ("3.5bpw", "mix3.5"), ("k8v4", "pack8/pack4"), ("fp4", "nvfp4"), ("none", "auto")],
        *[("fp8_e4m", "fp8_e4m3"), ("bflaot16", "bfloat16"), ("fitt", "fit")],
    ],
)
def test_an_unknown_name_gets_the_nearest_in_meaning(typed, nearest):
    with pytest.raises(ValueError, match=f"(Did you mean|nearest is) '{nearest}'"):
        kvpack.get_kv_cache_quant_method(typed)
