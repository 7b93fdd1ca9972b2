"""Opens a model for the commands, with one clear line for each way in which that fails. Its own code is never run."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from kvpack import planning
from kvpack.backends.torch_names import named_dtype
from kvpack.inference import placement
from kvpack.integrations.transformers.reader import positions_of
from kvpack.methods import is_auto
from kvpack.planning.hardware.detection import torch_device
from kvpack.planning.loading_dtype import loading_dtype
from kvpack.plumbing.text import first_line, one_line, quoted
from kvpack.weights import load_with_16bit_weights, narrow_share


@dataclass(frozen=True)
class ModelSource:
    """A model as far as it is known without its weights. A command makes its own refusals, and then calls `load`."""

    name: str
    config: PreTrainedConfig
    dtype: torch.dtype
    #: The layers spread over these, in order.
    devices: tuple[torch.device, ...]
    tokenizer: Any
    revision: str | None = None

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def positions(self) -> int | None:
        """The longest text that the model was made for."""
        return positions_of(self.config)

    def plan(self, kv_cache_dtype: Any, log: bool = False, **options: Any) -> planning.Plan:
        options |= {"dtype": self.dtype_name, "revision": self.revision, "log": log}
        return planning.plan(self.config, list(map(torch_device, self.devices)), kv_cache_dtype, **options)

    def check_tokens(self, ids: Iterable[int]) -> None:
        known = getattr(self.config.get_text_config(decoder=True), "vocab_size", None)
        if known and (largest := max(ids, default=0)) >= known:
            raise ValueError(f"The tokenizer is not this model's: it gave the id {largest}, and the model has {known}.")

    def load(self) -> Any:
        return load_weights(self.name, self.dtype, self.device, self.devices[1:], self.revision)


def open_model(
    name: str,
    *,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    threads: int | None = None,
    cpu_dtype: str = "auto",
    tokenizer: bool = True,
    revision: str | None = None,
    spread: bool | int = False,
) -> ModelSource:
    """Refuses all that can be refused without the weights.

    `cpu_dtype` is what the dtype "auto" means on a CPU. `spread` lets the model take several GPUs, or says how many.
    """
    if threads is not None:
        torch.set_num_threads(threads)
    config = load_config(name, revision)
    _model_class(config)
    devices = placement.named_devices(device, None if isinstance(spread, bool) else spread)
    if len(devices) > 1 and not spread:
        raise ValueError(f"This command runs on one device, not on {quoted(device)}. Name one, such as {devices[0]}.")
    if is_auto(dtype) and devices[0].type == "cpu":
        dtype = cpu_dtype
    if is_auto(dtype):  # the oldest card decides
        oldest_first = sorted(map(torch_device, devices), key=lambda card: not card.before_ampere)
        dtype = loading_dtype(config, oldest_first[0], partial(_narrow_share, config))
    chosen = named_dtype(dtype)
    if spread is True and is_auto(str(device)):
        devices = placement.roomy_devices(devices[0], lambda: _skeleton(config).num_parameters() * chosen.itemsize)
    return ModelSource(name, config, chosen, devices, _load_tokenizer(name, revision) if tokenizer else None, revision)


def load_config(name: str, revision: str | None = None) -> PreTrainedConfig:
    path = Path(name).expanduser()
    only_gguf = path.is_dir() and not (path / "config.json").is_file() and any(path.glob("*.gguf"))
    if only_gguf or (path.suffix.lower() == ".gguf" and not path.is_dir()):
        raise ValueError(
            f"'{one_line(name)}' is a model in GGUF, llama.cpp's format, which only plan, serve and eval take. "
            "Name the checkpoint that it was made from: a folder with config.json, or OWNER/NAME on the hub."
        )
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError(f"The folder '{one_line(name)}' holds no model: it lacks config.json.")
    if path.is_file() or (not path.exists() and (name.startswith(("/", ".", "~")) or name.count("/") > 1)):
        raise ValueError(f"There is no folder '{one_line(name)}'. Name a model's folder, or a hub model as OWNER/NAME.")
    with _refusing("the model", name):
        return AutoConfig.from_pretrained(expanduser(name), revision=revision, trust_remote_code=False)


def _load_tokenizer(name: str, revision: str | None) -> Any:
    with _refusing("the tokenizer of", name):
        tokenizer = AutoTokenizer.from_pretrained(expanduser(name), revision=revision, trust_remote_code=False)
    # With no tokenizer files, transformers makes an empty tokenizer that turns every text into nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"Cannot load the tokenizer of '{one_line(name)}': it has no tokenizer files.")
    return tokenizer


def load_weights(
    name: str,
    dtype: torch.dtype,
    device: torch.device,
    more_devices: Sequence[torch.device] = (),
    revision: str | None = None,
) -> Any:
    """The model, ready for inference. Every command's weights come through here."""
    config = load_config(name, revision)
    options = {"dtype": dtype, "revision": revision, "trust_remote_code": False}
    load = partial(_model_class(config).from_pretrained, expanduser(name), **options)
    with _refusing("the weights of", name):
        if more_devices:
            return placement.load_spread(load, [device, *more_devices]).eval()
        if device.type == "cpu" and dtype == torch.float32 and not _is_quantized(config):
            return load_with_16bit_weights(load).eval()
        return load().to(device).eval()


def _is_quantized(config: PreTrainedConfig) -> bool:
    """A quantizer may rewrite the weights after they have loaded."""
    return bool(getattr(config, "quantization_config", None))


def _narrow_share(config: PreTrainedConfig) -> float:
    return 0 if _is_quantized(config) else narrow_share(_skeleton(config))


def _skeleton(config: PreTrainedConfig) -> Any:
    with _refusing("the model", str(config.name_or_path)), torch.device("meta"):
        return _model_class(config).from_config(copy.deepcopy(config), trust_remote_code=False)


def _model_class(config: PreTrainedConfig) -> Any:
    """A checkpoint that also takes images or sound runs on text alone."""
    for auto_class, configs in (
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        (transformers.AutoModelForMultimodalLM, transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING),
    ):
        continues_text = auto_class is transformers.AutoModelForCausalLM or not config.is_encoder_decoder
        if continues_text and type(config) in configs:
            return auto_class
    raise ValueError(
        f"Cannot run '{one_line(config.name_or_path)}': a model of the type {quoted(config.model_type)} does not "
        "continue text. The commands need a decoder-only language model, with or without a vision tower."
    )


@contextmanager
def _refusing(what: str, name: str) -> Iterator[None]:
    """Broken checkpoints fail in the error types of half a dozen libraries."""
    bars = transformers.logging.is_progress_bar_enabled()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        cause = f"{first_line(error).rstrip('.')}."
        if "trust_remote_code" in str(error):
            cause = "it needs its own code, and kvpack never runs a checkpoint's code."
        raise ValueError(f"Cannot load {what} '{one_line(name)}': {cause}") from error
    finally:
        if bars:
            transformers.logging.enable_progress_bar()
