"""What kvpack's plugin adds to vLLM: the pack formats, on its own kernels."""

from kvpack.methods import CacheSpec
from kvpack.planning.engines.base import Deployment, Launch, Unsupported, first_failure

PACK_FORMATS = ("pack8", "pack4", "pack3", "pack2")
#: The key of vLLM's --additional-config that names a calibration file.
CALIBRATION_KEY = "kvpack_calibration"

_SERVED_KINDS = ("full", "sliding", "none")


def pack_launch(deployment: Deployment, spec: CacheSpec, name: str) -> Launch:
    """No --attention-backend: the plugin selects its own."""
    model, stored = deployment.model, deployment.stored(spec)
    kind = next((layer.kind for layer in model.layers if layer.kind not in _SERVED_KINDS), None)
    if obstacle := first_failure(
        (any(entry.name != name for _, entry in stored), "some layers in another format"),
        (any(layer.latent for layer, _ in stored), "latent attention (MLA)"),
        (model.sparse, "sparse attention"),
        (model.image_prefix, "image tokens that attend in both directions"),
        (kind, f"{kind} layers"),
        (len({layer.shape for layer, _ in stored}) > 1, "layers whose keys and values differ in size"),
        (deployment.directive.per_head_scales, "a checkpoint that has scales for each head"),
    ):
        raise Unsupported(f"kvpack's plugin cannot serve {name} with {obstacle}")

    for layer, entry in stored:
        if not (choice := deployment.kvpack_backend(layer, entry)).fused:
            raise Unsupported(choice.rejected[choice.passed_over[-1]])
    on_cpu = deployment.rig.devices[0].vendor == "cpu"
    kernels = "C++ kernels" if on_cpu else "Triton kernels, which have never run on a GPU"
    note = f"{name} comes from kvpack's plugin, so install kvpack beside vLLM on every machine. It uses its {kernels}."
    return Launch("CUSTOM", ["--kv-cache-dtype", name], notes=[note])
