"""Gathers each layer's scales and statistics, and says which were used.

A scales file wins over a calibration file, and that over the checkpoint. Without any, the scale is 1. Head
statistics come from a calibration file, or else with a mix.
"""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from kvpack.cache.config import LayerCalibration
from kvpack.calibration.checkpoint import assign_scales, checkpoint_scales, read_scale_tensors
from kvpack.calibration.file import calibrated_layers, is_safetensors, read_document, read_statistics
from kvpack.calibration.scales import SIDES, Scales, checked_scale
from kvpack.calibration.sglang import sglang_scales
from kvpack.methods.pages import Side
from kvpack.methods.spec import name_layers
from kvpack.planning.result import Plan
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line, quoted

Notice = tuple[int, str]  # a logging level and a sentence


def load_calibration(
    plan: Plan,
    *,
    quantization_param_path: FilePath | None = None,
    calibration: FilePath | None = None,
    tensors: Iterable[tuple[str, Tensor]] = (),
    log: bool = True,
) -> tuple[LayerCalibration, ...]:
    """One entry for each of `plan.layers`. `tensors` is a loaded model's parameters, for scales that no file holds."""
    formats = {layer.index: layer.format for layer in plan.layers if layer.format is not None}
    wanted = {(index, side) for index in formats for side in SIDES if getattr(formats[index], side).static_scale}
    layers: dict[int, LayerCalibration] = {}
    notices: list[Notice] = []
    scales = None

    if calibration is not None:
        source = f"the calibration file '{one_line(calibration)}'"
        document = read_document(calibration, source, plan)
        layers = calibrated_layers(document, source, plan)
        notices += _calibration_notices(source, str(document.get("model")), layers, plan, bool(wanted))
        if wanted:
            scales = _scales_of(layers, source)
    if own := _own_statistics(plan):
        if any(layer.balance is not None for layer in layers.values()):
            notices.append((logging.INFO, "The calibration file's head statistics win over those of the mix."))
        else:
            layers |= own
    if quantization_param_path is not None:
        scales = _read_scales_file(quantization_param_path, plan)

    if scales is not None:
        if wanted and plan.checkpoint.declares_scales:
            notices.append((logging.WARNING, f"The checkpoint's own scales are not used: {scales.source} wins."))
    elif wanted:
        scales = checkpoint_scales(plan, tensors)
    elif plan.checkpoint.declares_scales and any(entry.quantized for entry in formats.values()):
        unused = f"The checkpoint's cache scales are not used: {plan.kv_cache_dtype} has no static scale."
        notices.append((logging.WARNING, unused))
    if scales is not None:
        notices += _scale_notices(scales, wanted, plan)

    for level, sentence in notices if log else ():
        logger.log(level, "%s", sentence)
    used = {slot: scale for slot, scale in scales.found.items() if slot in wanted} if scales else {}
    return tuple(
        replace(
            layers.get(index, LayerCalibration()),
            key_scale=used.get((index, "keys"), 1.0),
            value_scale=used.get((index, "values"), 1.0),
        )
        for index in range(len(plan.layers))
    )


def _own_statistics(plan: Plan) -> dict[int, LayerCalibration]:
    """Those that a mix was measured with."""
    found = {}
    for layer, fields in zip(plan.layers, plan.spec.statistics or (), strict=False):
        if fields is not None and layer.format is not None and layer.format.keys.statistics:
            if (statistics := read_statistics(fields, layer.geometry.kv_heads, layer.geometry.key_dim)) is None:
                where = f"of layer {layer.index} in the plan file '{one_line(plan.spec.plan_file)}'"
                raise ValueError(f"The statistics {where} are damaged. Run `kvpack tune` again.")
            found[layer.index] = LayerCalibration(balance=statistics[0], query_moment=statistics[1], frozen=True)
    return found


def _read_scales_file(path: FilePath, plan: Plan) -> Scales:
    source = f"the scales file '{one_line(path)}'"
    document = read_document(path, source, plan)
    if not is_safetensors(path):
        return sglang_scales(document, source, plan)
    scales = assign_scales(Scales(source), read_scale_tensors(Path(path)).items(), plan)
    if not scales.found:
        raise ValueError(f"No tensor in {source} has a name such as 'model.layers.0.self_attn.k_scale'.")
    return scales


def _scales_of(layers: dict[int, LayerCalibration], source: str) -> Scales:
    scales = Scales(source)
    for index, layer in layers.items():
        scales.found[index, "keys"] = checked_scale(layer.key_scale, 1, source)
        scales.found[index, "values"] = checked_scale(layer.value_scale, 1, source)
    return scales


def _calibration_notices(
    source: str, made_for: str, layers: dict[int, LayerCalibration], plan: Plan, uses_scales: bool
) -> Iterator[Notice]:
    if Path(made_for).name != Path(plan.checkpoint.name).name:
        yield logging.WARNING, f"The sizes in {source} fit, but it was measured on {quoted(made_for)}."
    readers = [layer.index for layer in plan.layers if layer.format is not None and layer.format.keys.statistics]
    if served := sum(layers[index].balance is not None for index in readers):
        yield logging.INFO, f"{served} of {len(readers)} layers got head statistics from {source}."
    elif not uses_scales:
        yield logging.WARNING, f"Nothing in {source} is used by {plan.kv_cache_dtype}."


def _scale_notices(scales: Scales, wanted: set[tuple[int, Side]], plan: Plan) -> Iterator[Notice]:
    needing = {index for index, _ in wanted}
    lacking = sorted(wanted - scales.found.keys())
    served = len(needing - {index for index, _ in lacking})
    if wanted:
        count = f"{served} of {len(needing)} layers got cache scales from {scales.source}"
        if not lacking:
            yield logging.INFO, f"{count}."
        else:
            expected = scales.found or scales.ignored or plan.checkpoint.declares_scales
            rest = f"The scale is 1.0 in {name_layers(index for index, _ in lacking)}"
            yield logging.WARNING if expected else logging.INFO, f"{count}. {rest}; `kvpack calibrate` measures scales."
    if spare := {index for index, _ in scales.found} - needing:
        why = "the format there has no static scale"
        yield logging.WARNING, f"The scales for {name_layers(spare)} in {scales.source} are not used: {why}."
    for why, names in scales.ignored.items():
        others = f" and {len(names) - 1} like it are" if len(names) > 1 else " is"
        yield logging.WARNING, f"In {scales.source}, {quoted(names[0])}{others} not used: {why}."
