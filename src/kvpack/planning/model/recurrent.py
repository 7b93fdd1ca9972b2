"""The state that a recurrent layer keeps for each sequence, from a config."""

from dataclasses import replace

from kvpack.planning.model.layers import Recurrence
from kvpack.planning.model.section import Section
from kvpack.planning.model.text_config import HEAD_DIM, HIDDEN_SIZE, QUERY_HEADS

_CONV_KERNEL = (
    *("linear_conv_kernel_dim", "short_conv_kernel_size", "mamba_d_conv", "conv_kernel"),
    *("conv1d_width", "conv_l_cache"),
)
_STATE_DTYPE = ("mamba_ssm_cache_dtype", "mamba_ssm_dtype")


def read_recurrence(text: Section) -> Recurrence | None:
    """None where the config names no kind of recurrence that is known here, or sizes that make no sense."""
    try:
        text = text.merged({f"linear_{name}": size for name, size in text.child("linear_attn_config").values.items()})
        hidden = text.count(*HIDDEN_SIZE) or 0
        kernel = text.count(*_CONV_KERNEL, "linear_short_conv_kernel_size") or 4
        readers = (_delta_net, _mamba, _lightning, _short_convolution)
        found = next(filter(None, (read(text, hidden, kernel) for read in readers)), None)
    except ValueError:
        return None
    size = {"float16": 2, "bfloat16": 2, "float32": 4}.get(text.word(*_STATE_DTYPE) or "")
    return found and replace(found, value_bytes=size, newest_values=found.conv_values // kernel)


def _delta_net(text: Section, hidden: int, kernel: int) -> Recurrence | None:
    """Gated DeltaNet, and Kimi's variant of it."""
    heads = text.count("linear_num_value_heads", "linear_num_heads")
    key_dim = text.count("linear_key_head_dim", "linear_head_dim")
    if not (heads and key_dim):
        return None
    keys = (text.count("linear_num_key_heads") or heads) * key_dim
    values = heads * (text.count("linear_value_head_dim") or key_dim)
    return Recurrence((2 * keys + values) * kernel, key_dim * values)


def _mamba(text: Section, hidden: int, kernel: int) -> Recurrence | None:
    state = text.count("mamba_d_state", "ssm_state_size", "state_size", "d_state")
    if not state:
        return None
    by_heads = (text.count("mamba_num_heads") or 0) * (text.count("mamba_head_dim") or 0)
    without_mlp = text.word("model_type") in ("mamba", "falcon_mamba")
    stated = text.count("intermediate_size" if without_mlp else "mamba_d_ssm")
    inner = stated or by_heads or hidden * (text.count("mamba_expand", "expand") or 2)
    # Only Mamba-2 has groups, and it convolves their B and C too.
    convolved = inner + 2 * state * (text.count("mamba_n_groups", "mamba_ngroups", "n_groups") or 0)
    return Recurrence(convolved * kernel, inner * state)


def _lightning(text: Section, hidden: int, kernel: int) -> Recurrence | None:
    if not (text.find("lightning_nh", "attn_type_list") or text.word("model_type") == "minimax"):
        return None
    heads = text.count("lightning_nh", *QUERY_HEADS) or 1
    width = text.count("lightning_head_dim", *HEAD_DIM) or hidden // heads
    return Recurrence(0, heads * width * width)


def _short_convolution(text: Section, hidden: int, kernel: int) -> Recurrence | None:
    """LFM2's, which is all that the layer keeps, and Griffin's, which feeds a vector of state."""
    if width := text.count("lru_width"):
        return Recurrence(width * kernel, width)
    if text.find("conv_l_cache"):
        return Recurrence(hidden * kernel, 0)
    return None
