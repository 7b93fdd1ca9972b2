"""Under `--kv-cache-dtype auto`, drops a checkpoint's directive that the plan refuses. It never adds one."""

import os
from collections.abc import Mapping
from typing import Any

from kvpack.integrations.vllm.plugin import logger
from kvpack.integrations.vllm.rig import is_configured_apart, plan_for

SWITCH = "KVPACK_VLLM_POLICY"


def is_enabled() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() not in ("0", "off", "false", "no")


def resolve_auto(resolved: str, arguments: Any, model_config: Any, platform: Any) -> str:
    """`resolved` is vLLM's own answer, which also stands whenever the plan cannot be made."""
    try:
        if not is_enabled() or (resolved == "auto" and not _layers_would_quantize(model_config.hf_config)):
            return resolved
        if is_configured_apart(arguments):
            raise ValueError(
                "each machine sees only its own devices, so the ranks could disagree. Start each with "
                "`kvpack serve --devices` and the whole list, or pass --kv-cache-dtype."
            )
        plan = plan_for(arguments, model_config, platform, "auto")
    except Exception as error:  # a failure of ours must not stop vLLM
        logger.warning("kvpack leaves the checkpoint's cache directive to vLLM: %s", error)
        return resolved
    if plan.checkpoint_directive is None or plan.cache_dtype_from_checkpoint:
        return resolved
    logger.info("kvpack: %s", plan.reasons[0])
    # By name: under "auto", the layers would apply a compressed-tensors scheme again.
    return plan.model_dtype


def _layers_would_quantize(config: Any) -> bool:
    """vLLM leaves a compressed-tensors scheme at "auto", and each attention layer then turns it into FP8."""
    sections = (
        getattr(config, "quantization_config", None),
        getattr(getattr(config, "text_config", None), "quantization_config", None),
        getattr(config, "compression_config", None),
    )
    section = next((section for section in sections if isinstance(section, Mapping)), {})
    method = str(section.get("quant_method", "")).lower().replace("_", "-")
    return method == "compressed-tensors" and section.get("kv_cache_scheme") is not None
