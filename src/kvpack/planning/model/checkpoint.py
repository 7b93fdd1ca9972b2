"""Finds a model's config.json and ModelOpt sidecar, or its GGUF header. No weights are read, and no code is run."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from kvpack.planning.model import hub
from kvpack.planning.model.gguf import Gguf, existing_path, is_gguf, read_gguf
from kvpack.planning.model.section import Section
from kvpack.planning.model.text_config import class_defaults
from kvpack.plumbing.json_files import check_nesting, read_json_object
from kvpack.plumbing.text import one_line, quoted

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedConfig

#: A folder, a config file, a hub name, the contents of a config.json, a transformers config or a loaded model.
ModelLike: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | PreTrainedConfig | Module"

CONFIG = "config.json"
PARAMS = "params.json"  # Mistral's own layout
SIDECAR = "hf_quant_config.json"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".onnx")
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Section
    sidecar: Section | None = None
    folder: str | None = None
    hub_name: str | None = None
    revision: str | None = None
    notes: tuple[str, ...] = ()
    #: It has a params.json in place of a config.json, and transformers cannot load it.
    mistral_layout: bool = False
    gguf: Gguf | None = None

    @property
    def needs_own_code(self) -> bool:
        """Its config names classes that it brings along, for an architecture that transformers lacks."""
        return bool(self.config.child("auto_map").values) and self.config.word("model_type") not in class_defaults()


def is_loaded(model: Any) -> bool:
    return hasattr(model, "config") and callable(getattr(model, "parameters", None))


def read_checkpoint(model: ModelLike, revision: str | None = None) -> Checkpoint:
    if isinstance(model, str | os.PathLike):
        name = os.fsdecode(model)
        return _from_gguf(name, revision) if is_gguf(name) else _from_name(name, isinstance(model, str), revision)
    if isinstance(model, Mapping):
        return Checkpoint("", _checked(model))
    config: Any = getattr(model, "config", model)
    if isinstance(config, type) or not (hasattr(config, "to_dict") or hasattr(config, "__dict__")):
        raise ValueError(f"The model must be a folder, a hub name, a config or a loaded model, not {quoted(model)}.")
    section = _checked(config.to_dict() if hasattr(config, "to_dict") else vars(config))
    name = str(getattr(config, "name_or_path", None) or getattr(config, "_name_or_path", None) or "")
    if name and os.path.exists(name):
        folder = name if os.path.isdir(name) else os.path.dirname(name) or "."
        return Checkpoint(name, section, _sidecar_in(folder), os.path.abspath(folder))
    revision = revision or getattr(config, "_commit_hash", None)
    if _HUB_NAME.fullmatch(name) and (path := hub.cached(name, CONFIG, revision)):
        folder = os.path.dirname(path)
        return Checkpoint(name, section, _sidecar_in(folder), folder, name, hub.commit_of(path))
    return Checkpoint(name, section)


def _checked(values: Mapping[str, Any]) -> Section:
    check_nesting(values, "The config")
    return Section(values, "the config")


def _from_name(name: str, may_be_remote: bool, revision: str | None) -> Checkpoint:
    if not name.strip() or "\0" in name:
        raise ValueError(f"The model name {quoted(name)} is not valid. Give a folder, a config.json or a hub name.")
    if path := existing_path(name):
        return _from_path(path)
    repository = name.strip().removeprefix("https://huggingface.co/").removesuffix("/")
    if not may_be_remote or not _HUB_NAME.fullmatch(repository) or repository.lower().endswith(".json"):
        raise ValueError(f"The model '{one_line(name[:1000])}' was not found: no such file or folder.")
    config = hub.download(repository, CONFIG, revision) or hub.download(repository, PARAMS, revision)
    if config is None:
        raise ValueError(
            f"The model {quoted(repository)} was not found on the hub, or it has no {CONFIG}. "
            "A GGUF there is named as owner/repo:Q4_K_M."
        )
    commit, notes = hub.commit_of(config), []
    try:
        sidecar = hub.download(repository, SIDECAR, commit)
    except hub.Unreachable:
        sidecar = None
        notes.append(f"The hub could not be asked for {SIDECAR}, so a directive in that file would be missed.")
    sections = _read(config), _read(sidecar) if sidecar else None
    folder, file = os.path.split(config)
    return Checkpoint(repository, *sections, folder, repository, commit, tuple(notes), mistral_layout=file == PARAMS)


def _from_path(path: str) -> Checkpoint:
    folder = path if os.path.isdir(path) else os.path.dirname(path) or "."
    names_config = folder != path and not path.lower().endswith((*_WEIGHT_SUFFIXES, SIDECAR))
    config = path if names_config else _file_in(folder, CONFIG) or _file_in(folder, PARAMS)
    if config is None:
        adapter = " It holds an adapter: plan its base model." if _file_in(folder, "adapter_config.json") else ""
        raise ValueError(f"The folder '{one_line(folder)}' has no {CONFIG}, which planning needs.{adapter}")
    mistral = os.path.basename(config).lower() == PARAMS and not _file_in(folder, CONFIG)
    return Checkpoint(folder, _read(config), _sidecar_in(folder), os.path.abspath(folder), mistral_layout=mistral)


def _from_gguf(name: str, revision: str | None) -> Checkpoint:
    file = read_gguf(name, revision)
    family = file.metadata.get("general.architecture")
    values = {key.removeprefix(f"{family}."): value for key, value in file.metadata.items()}
    config = Section({**values, "model_type": family}, f"'{one_line(name)}'")
    folder = None if file.repository else os.path.dirname(file.path)
    return Checkpoint(name, config, folder=folder, hub_name=file.repository, revision=file.revision, gguf=file)


def _file_in(folder: str, filename: str) -> str | None:
    if os.path.lexists(path := os.path.join(folder, filename)):
        return path
    try:
        return next((os.path.join(folder, name) for name in os.listdir(folder) if name.lower() == filename), None)
    except OSError as error:
        raise ValueError(f"Cannot read the folder '{one_line(folder)}': {error.strerror}.") from error


def _sidecar_in(folder: str) -> Section | None:
    path = _file_in(folder, SIDECAR)
    return _read(path) if path else None


def _read(path: str) -> Section:
    return Section(read_json_object(path), f"'{one_line(path)}'")
