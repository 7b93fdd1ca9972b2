"""Loads a model and its tokenizer for the commands, with one clear line for each way in which that fails."""

from __future__ import annotations

import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from kvpack.json_files import one_line
from kvpack.notices import logger
from kvpack.torch_names import choose_device, named_dtype

#: The share of the free memory that weights may take when `auto` widens them.
MEMORY_SHARE = 0.6
_CPU_FLAGS = {
    torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"},
    torch.float16: {"avx512_fp16", "amx_fp16", "asimdhp"},
}


def load_model(name: str, dtype: str | torch.dtype = "auto", device: str | torch.device = "auto") -> tuple[Any, Any]:
    """The model, ready for inference, and its tokenizer. Never runs a checkpoint's own code."""
    config, device = load_config(name), choose_device(device)
    dtype = choose_dtype(config, dtype, device)
    tokenizer = load_tokenizer(name)
    return load_weights(name, dtype, device), tokenizer


def load_config(name: str) -> PreTrainedConfig:
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError(f"The folder '{one_line(name)}' holds no model: it lacks config.json.")
    if path.is_file() or (not path.exists() and (name.startswith(("/", ".", "~")) or name.count("/") > 1)):
        raise ValueError(f"There is no folder '{one_line(name)}'. Name a model's folder, or a hub model as OWNER/NAME.")
    with _refusing("the model", name):
        return AutoConfig.from_pretrained(_location(name), trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    with _refusing("the tokenizer of", name):
        tokenizer = AutoTokenizer.from_pretrained(_location(name), trust_remote_code=False)
    # With no tokenizer files, transformers makes an empty tokenizer that turns every text into nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"Cannot load the tokenizer of '{one_line(name)}': it has no tokenizer files.")
    return tokenizer


def load_weights(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    with _refusing("the weights of", name):
        model = AutoModelForCausalLM.from_pretrained(_location(name), dtype=dtype, trust_remote_code=False)
        return model.to(device).eval()  # type: ignore[arg-type]


def choose_dtype(config: PreTrainedConfig, dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    """`auto` is the checkpoint's dtype, unless the device has no fast arithmetic for it."""
    if dtype != "auto":
        return named_dtype(dtype)
    saved = config.dtype or config.get_text_config(decoder=True).dtype
    if not isinstance(saved, torch.dtype) or saved not in _CPU_FLAGS:
        return torch.float32
    name = str(saved).removeprefix("torch.")
    if device.type == "cuda" and saved == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        logger.info("Running in float16: this GPU has no bfloat16 arithmetic. --dtype overrides this.")
        return torch.float16
    if device.type != "cpu" or _CPU_FLAGS[saved] & _cpu_flags():
        return saved
    if 4 * _parameter_count(config) > MEMORY_SHARE * psutil.virtual_memory().available:
        logger.warning("Running in %s, which is slow on this processor, because float32 would not fit in memory.", name)
        return saved
    logger.info("Running in float32: this processor has no %s arithmetic. --dtype %s overrides this.", name, name)
    return torch.float32


def _cpu_flags() -> set[str]:
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return {"asimdhp"}
    try:
        return set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return set()


def _parameter_count(config: PreTrainedConfig) -> int:
    with _refusing("the model", config.name_or_path), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()


def _location(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _first_line(error: BaseException) -> str:
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return line if line.endswith(".") else f"{line}."


@contextmanager
def _refusing(what: str, name: str) -> Iterator[None]:
    """Broken checkpoints fail in the error types of half a dozen libraries."""
    bars = transformers.logging.is_progress_bar_enabled()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        cause = _first_line(error)
        if "trust_remote_code" in str(error):
            cause = "it needs its own code, and kvpack never runs a checkpoint's code."
        raise ValueError(f"Cannot load {what} '{one_line(name)}': {cause}") from error
    finally:
        if bars:
            transformers.logging.enable_progress_bar()
