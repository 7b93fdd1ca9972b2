"""Loads a model and its tokenizer for the commands, with one clear line for each way in which that fails."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from kvpack.methods import is_auto
from kvpack.planning.detection import torch_device
from kvpack.planning.loading_dtype import loading_dtype
from kvpack.text import one_line
from kvpack.torch_names import choose_device, named_dtype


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
        return model.to(device).eval()


def choose_dtype(config: PreTrainedConfig, dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    return named_dtype(loading_dtype(config, torch_device(device)) if is_auto(dtype) else dtype)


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
