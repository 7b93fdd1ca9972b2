"""Private names of torch and of transformers stand in one place each, and the default path survives their change."""

import ast
import subprocess
import sys
from pathlib import Path

import kvpack

SOURCE = Path(kvpack.__file__).parent
TESTS = Path(__file__).parents[1]

#: transformers is imported with these names changed throughout, as a release would. torch's are taken away.
AFTER_A_RELEASE = r"""
import importlib.machinery, re, sys, tempfile, torch

RENAMED = re.compile(
    r"\b(_prepare_cache_for_generation|_valid_auto_compile_criteria|_prepare_position_ids_for_generation"
    r"|_supports_default_dynamic_cache|_can_compile_fullgraph|_is_hf_initialized|_model_mapping"
    r"|LinearAttentionAndFullAttentionLayer|DummyLayer)\b"
)
get_code = importlib.machinery.SourceFileLoader.get_code

def renaming(loader, name):
    text = loader.get_data(loader.path).decode() if name.startswith("transformers.") else ""
    renamed = RENAMED.sub(r"\1_2", text)
    return get_code(loader, name) if renamed == text else compile(renamed, loader.path, "exec")

importlib.machinery.SourceFileLoader.get_code = renaming
import transformers.modeling_utils
assert not hasattr(transformers.GenerationMixin, "_prepare_cache_for_generation")
torch.Tensor._make_wrapper_subclass = torch.ops.mkldnn._linear_pointwise = lambda: None
sys.modules["torch._inductor.compile_fx"] = None

import kvpack
from kvpack.inference.compiling import compile_step
from kvpack.inference.loading import load_weights
from support.generation import assert_same, generate, only_fused, padded_batch
from support.tiny_models import tiny_model

ids, mask = padded_batch(70, [0, 9])
with tempfile.TemporaryDirectory() as folder:
    tiny_model("mistral", num_hidden_layers=2).bfloat16().save_pretrained(folder)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = load_weights(folder, torch.float32, torch.device("cpu"))
    expected = generate(stock, ids, attention_mask=mask)
assert model.lm_head.weight.narrow_values.dtype == torch.bfloat16
assert_same(generate(model, ids, attention_mask=mask, cache=kvpack.PackedCache(model.config)), expected)
kvpack.enable(model)
with only_fused():
    assert_same(generate(model, ids, attention_mask=mask), expected)
assert compile_step(model) is None
"""


def test_a_model_loads_and_runs_fused_after_private_names_have_changed():
    run = subprocess.run([sys.executable, "-c", AFTER_A_RELEASE], cwd=TESTS, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Going on without compiling" in run.stderr


def private_names(path):
    """Attributes and modules that begin with an underscore, and that belong neither to `self` nor to kvpack."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "twin"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("kvpack"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))


def test_the_host_uses_no_private_name_elsewhere():
    others = {"_replace", "_kvpack", "_hf_hook"}  # Python's, ours and accelerate's
    files = [*(SOURCE / "integrations/transformers").rglob("*.py"), *(SOURCE / "weights").glob("*.py")]
    files += [SOURCE / "inference" / name for name in ("compiling.py", "loading.py", "placement.py")]
    found = {
        (path.name, name)
        for path in files
        for name in private_names(path)
        if name.startswith("_") and not name.endswith("__") and name not in others and path.parent.name != "batching"
    }
    assert not found
