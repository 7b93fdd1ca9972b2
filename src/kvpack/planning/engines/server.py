"""What vLLM and SGLang have in common: formats and backends of their own, and kvpack's plugin for the other formats."""

from abc import abstractmethod
from collections.abc import Mapping

from kvpack.methods import CacheSpec, LayerFormat
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning.capacity import page_bytes
from kvpack.planning.engines.base import Deployment, Engine, Launch, Unsupported, stated
from kvpack.planning.engines.vllm_pack import needs_plugin
from kvpack.planning.hardware.devices import Device
from kvpack.planning.model.layers import LayerGeometry
from kvpack.plumbing.text import quoted

#: What a server loads onto a card beside weights and cache, such as its kernels and its buffers for communication.
RUNTIME_BYTES = 2**30


class Server(Engine):
    serves = True
    #: Its names for the formats that it has without the plugin.
    spellings: Mapping[str, str]
    #: Its flags for the tensor, pipeline and data parallel sizes, the context and the batch.
    size_flags: tuple[str, str, str, str, str]
    #: The AMD architectures that its published wheels have kernels for, and how it is built for sm_70.
    wheel_architectures: tuple[str, ...]
    build_for_volta: str
    #: Its slowest backend, and those that leave out a cap on attention scores.
    last_resort: str
    without_soft_cap: tuple[str, ...]

    @abstractmethod
    def own_launch(self, deployment: Deployment, spec: CacheSpec, formats: list[LayerFormat]) -> Launch:
        """For `formats` that all have a spelling."""

    @abstractmethod
    def plugin_launch(self, deployment: Deployment, spec: CacheSpec) -> Launch: ...

    @abstractmethod
    def card_room(self, deployment: Deployment, card: Device) -> int: ...

    def room(self, deployment: Deployment, device: Device) -> int:
        if device.vendor != "cpu":
            return self.card_room(deployment, device)
        return super().room(deployment, device) - (0 if deployment.memory_given else 2 * RUNTIME_BYTES)

    def index_bytes(self, deployment: Deployment) -> int:
        model = deployment.model
        return _scaled_fp8_bytes(model.index_dim) if model.latent else super().index_bytes(deployment)

    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        rig, model, dtype = deployment.rig, deployment.model, deployment.model_dtype
        formats = list(dict.fromkeys(entry for _, entry in deployment.stored(spec))) or [spec.default]
        self._check_devices(deployment, formats)
        if not needs_plugin(formats) or spec == deployment.directive.spec:  # a checkpoint never switches the plugin on
            self._check_formats(deployment, formats)
            launch = self.own_launch(deployment, spec, formats)
        elif model.unread:  # kvpack's attention stands in for a server's only where it is known to do the same
            unread = ", ".join(map(quoted, model.unread))
            raise Unsupported(f"kvpack did not read {unread} in the config, which may change attention")
        elif model.position_bias:
            raise Unsupported("kvpack's kernels add no position bias, such as this model's ALiBi")
        else:
            launch = self.plugin_launch(deployment, spec)
        # Left to themselves, the servers would narrow float32.
        launch.args += [] if dtype == deployment.saved_dtype != "float32" else ["--dtype", dtype]
        parallel = [size if size > 1 else None for size in (rig.tensor, rig.pipeline, rig.data)]
        launch.args += stated(*zip(self.size_flags, (*parallel, deployment.context, deployment.batch), strict=True))
        launch.warnings += self._cautions(deployment, launch.backend)
        return launch

    def _check_devices(self, deployment: Deployment, formats: list[LayerFormat]) -> None:
        devices = deployment.rig.kinds
        if len(vendors := sorted({device.vendor for device in devices})) > 1:
            raise Unsupported(f"{self.title} runs on one kind of device at a time, not on {' and '.join(vendors)}")
        if vendors[0] not in ("nvidia", "amd", "cpu"):
            raise Unsupported(f"kvpack has no facts about {self.title} on {vendors[0]}")
        for device in devices:
            if 0 < device.sm < 70:
                raise Unsupported(f"{self.title} needs sm_70 or newer, not {device}")
            if device.before_ampere and "bfloat16" in (deployment.model_dtype, *(entry.name for entry in formats)):
                raise Unsupported(f"bfloat16 needs sm_80 or newer, and {device} is older")

    def _check_formats(self, deployment: Deployment, formats: list[LayerFormat]) -> None:
        """The servers keep keys and values alike, and do not convert between unquantized types."""
        for entry in formats:
            if entry.keys.name != entry.values.name:
                raise Unsupported(f"{self.title} stores keys and values in one format")
            if entry.name not in self.spellings:
                raise Unsupported(f"{self.title} has no format with the numerics of {entry.name}")
            if not entry.quantized and entry.name != deployment.model_dtype:
                raise Unsupported(
                    "an unquantized cache must have the dtype that the model runs in, which is "
                    f"{deployment.model_dtype} unless you pass --dtype {entry.name}"
                )

    def _cautions(self, deployment: Deployment, backend: str) -> list[str]:
        warnings = []
        for device in deployment.rig.kinds:
            if 0 < device.sm < 75 or (device.gfx and device.gfx not in self.wheel_architectures):
                how = self.build_for_volta if device.sm else "from source"
                warnings.append(f"{self.title}'s published wheels have no kernels for {device}: build it {how}.")
            if device.before_ampere and backend.lower().startswith("triton"):
                warnings.append(f"{backend} is slow on {device}, where Triton uses no tensor cores.")
        if deployment.model.soft_cap and backend in self.without_soft_cap:
            warnings.append(f"{backend} leaves out this model's cap on attention scores, unlike the Triton backend.")
        if backend == self.last_resort:
            warnings.append(f"{backend} is {self.title}'s last resort, and is slow.")
        return warnings


def own_page_bytes(deployment: Deployment, layer: LayerGeometry, stored: LayerFormat) -> int:
    """FlashMLA's FP8 for sparse attention has scales in each row, and leaves the rotary part in 16 bits.

    The TensorRT-LLM kernels, which are preferred on sm_10x, take less.
    """
    if deployment.rig.vendor == "nvidia" and deployment.model.sparse and layer.latent and stored.name == "fp8_e4m3":
        return PAGE_TOKENS * (_scaled_fp8_bytes(layer.key_dim) + 2 * layer.value_dim)
    return page_bytes(layer, stored)


def _scaled_fp8_bytes(width: int) -> int:
    """FP8 values with a float32 scale for each 128."""
    return width + 4 * -(-width // 128)
