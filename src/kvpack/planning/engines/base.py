"""What the planner asks of an engine: can it run this cache here, on which backend, and with which flags."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

from kvpack.backends.selection import Choice, Request, choose_backend
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat
from kvpack.methods.pages import PAGE_TOKENS
from kvpack.planning.capacity import Share, page_bytes
from kvpack.planning.hardware.devices import Device
from kvpack.planning.hardware.rig import Rig
from kvpack.planning.model.checkpoint import Checkpoint
from kvpack.planning.model.directive import Directive
from kvpack.planning.model.layers import LayerGeometry, ModelGeometry, value_bytes
from kvpack.planning.model.weights import Weights
from kvpack.plumbing.text import quoted

DEFAULT_CONTEXT = 8192
#: What a server loads onto a card beside weights and cache, such as its kernels and its buffers for communication.
RUNTIME_BYTES = 2**30


@dataclass(frozen=True)
class Deployment:
    """A model on some devices. Deciding reads nothing else."""

    model: ModelGeometry
    directive: Directive
    rig: Rig
    saved_dtype: str | None
    model_dtype: str
    #: Libraries that the engine lacks.
    without: frozenset[str]
    #: The vector kernels of this machine's CPU, if it takes part.
    instruction_set: str | None
    has_amx: bool
    checkpoint: Checkpoint
    #: As it was asked for. The checkpoint has the commit that it led to.
    revision: str | None
    notes: tuple[str, ...]
    dtype_given: bool
    #: The tokens of a sequence and the sequences at a time, if they were asked for.
    context: int | None = None
    batch: int | None = None
    #: None if their size is unknown, or was not needed.
    weights: Weights | None = None
    memory_given: bool = False
    #: The user's own share of each device for the engine.
    memory_share: float | None = None

    @property
    def has_job(self) -> bool:
        return bool(self.context or self.batch)

    @property
    def job(self) -> tuple[int, int]:
        """The context and the batch that sizes are given for."""
        return self.context or min(self.model.max_context or DEFAULT_CONTEXT, DEFAULT_CONTEXT), self.batch or 1

    @property
    def request(self) -> str:
        return "{1:,} x {0:,} tokens".format(*self.job)

    @cached_property
    def cached_layers(self) -> list[tuple[int, LayerGeometry]]:
        return [(index, layer) for index, layer in enumerate(self.model.layers) if layer.cached]

    @cached_property
    def _layer_counts(self) -> Counter[LayerGeometry]:
        return Counter(layer for _, layer in self.cached_layers)

    @property
    def stages(self) -> list[range]:
        """The layers of each pipeline stage. The servers give those that are left over to the last stages but one."""
        stages, (even, over) = self.rig.pipeline, divmod(len(self.model.layers), self.rig.pipeline)
        ends = [0, *accumulate(even + (stages - 1 - over <= stage < stages - 1) for stage in range(stages))]
        return [range(*pair) for pair in pairwise(ends)]

    def count_stored(self, spec: CacheSpec) -> dict[tuple[LayerGeometry, LayerFormat], int]:
        """How many layers there are of each pair of sizes and format."""
        if not spec.exceptions:  # most specs, and a comparison asks about dozens
            return {(layer, spec.default): count for layer, count in self._layer_counts.items()}
        return Counter((layer, spec.for_layer(index)) for index, layer in self.cached_layers)

    def stored(self, spec: CacheSpec) -> list[tuple[LayerGeometry, LayerFormat]]:
        """Each different pair of a layer and its format."""
        return list(self.count_stored(spec))

    def kvpack_backend(self, layer: LayerGeometry, stored: LayerFormat) -> Choice:
        """Which of kvpack's own backends runs this layer on all the devices."""
        requests = [
            Request(stored, layer.key_dim, layer.value_dim, one.torch_type, one.capability, one.gfx, one.present)
            for one in self.rig.kinds
        ]
        return choose_backend(requests, {name: f"{name} is not installed" for name in self.without})


@dataclass
class Launch:
    """How an engine is started with one format: its backend and its flags."""

    backend: str
    args: list[str]
    rejected: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: Where it differs from `backend`. None leaves the layer on the framework's own cache.
    layer_backends: dict[tuple[LayerGeometry, LayerFormat], str | None] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    #: Why the engine will fail although it accepts these flags.
    obstacle: str | None = None
    #: One sentence on what of kvpack's the command needs, and on how far that has been run.
    needs: str | None = None

    @property
    def pinned(self) -> bool:
        return any(flag.endswith("attention-backend") for flag in self.args)


class Unsupported(ValueError):
    """The engine cannot run a format here. The message is a clause that says why."""


class Engine(ABC):
    name: str
    title: str
    version: str
    #: It is a server that shards heads over devices and runs float32 checkpoints in 16 bits.
    serves = True
    reads_gguf = False
    #: Its environment can measure a model for a mix.
    measures = True
    #: Of an engine that stops unless one sequence of its longest context fits: what makes it shorten that instead.
    shorter_context_flags: tuple[str, ...] = ()
    share_flag: str | None = None
    #: The families whose recurrent state it keeps in the model's dtype, unless the config names another.
    narrows_state_of: tuple[str, ...] = ()

    @abstractmethod
    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        """Raises `Unsupported`."""

    @abstractmethod
    def command(self, model: str, args: list[str]) -> list[str]: ...

    def parse(self, kv_cache_dtype: object) -> CacheSpec:
        return CacheSpec.parse(kv_cache_dtype)

    def own_methods(self) -> list[KVCacheQuantMethodBase]:
        """Its formats that kvpack's registry lacks."""
        return []

    def missing_libraries(self) -> set[str]:
        return set()

    def why_not_directive(self, deployment: Deployment) -> str | None:
        """Why the engine would not do what the checkpoint means, even though it has the format."""
        return None

    def why_not_load(self, deployment: Deployment) -> str | None:
        """Why its command would refuse this checkpoint or this context, whatever the format."""
        longest = deployment.model.max_context
        if longest and (deployment.context or 0) > longest:
            return f"{self.title} takes no context above the {longest:,} tokens of the config"
        return None

    def refuses_float16(self, checkpoint: Checkpoint) -> bool:
        return False

    def command_flags(self, deployment: Deployment, launch: Launch) -> list[str]:
        """The plan's flags, and those that select the devices."""
        return launch.args

    def weight_dtype(self, deployment: Deployment) -> str:
        """What unquantized weights are held in."""
        return deployment.model_dtype

    def device_variables(self, rig: Rig) -> dict[str, str]:
        return {}

    def room(self, deployment: Deployment, device: Device) -> int:
        """What it has of a device for the weights and the cache. The rest is left to activations and the runtime."""
        return int((deployment.memory_share or 0.9) * (device.memory or 0))

    @abstractmethod
    def cache_bytes(self, deployment: Deployment, share: Share, context: int, batch: int) -> int:
        """What it must have on one device to hold `batch` sequences of `context` tokens at once."""

    def holds(self, deployment: Deployment, share: Share, budget: int, context: int, batch: int) -> bool:
        return self.cache_bytes(deployment, share, context, batch) <= budget

    def reported_tokens(self, deployment: Deployment, share: Share, budget: int, context: int) -> int | None:
        """Its own count of what fits, where that is not the length of the sequences that do."""
        return None

    def budget_flags(self, budget: int, tokens: int | None) -> list[str]:
        """What limits its cache on each device to these bytes, which hold these tokens."""
        return []

    def page_bytes(self, deployment: Deployment, layer: LayerGeometry, stored: LayerFormat) -> int:
        if self.pads_latent_rows(deployment, layer, stored):
            return PAGE_TOKENS * (_scaled_fp8_bytes(layer.key_dim) + 2 * layer.value_dim)
        return page_bytes(layer, stored)

    def pads_latent_rows(self, deployment: Deployment, layer: LayerGeometry, stored: LayerFormat) -> bool:
        """FlashMLA's FP8 for sparse attention has scales in each row, and leaves the rotary part in 16 bits."""
        on_nvidia = deployment.rig.devices[0].vendor == "nvidia"
        return self.serves and on_nvidia and deployment.model.sparse and layer.latent and stored.name == "fp8_e4m3"

    def state_bytes(self, deployment: Deployment) -> int:
        """Of one sequence in one recurrent layer."""
        if (state := deployment.model.recurrence) is None:
            return 0
        own = value_bytes(deployment.model_dtype)
        usual = own if deployment.model.model_type.startswith(self.narrows_state_of) else 4
        recent = state.conv_values - state.newest_values * self.serves
        return recent * own + state.state_values * (state.value_bytes or usual)

    def index_bytes(self, deployment: Deployment) -> int:
        """Of one token's key in one layer of a sparse-attention indexer."""
        width = deployment.model.index_dim
        if self.serves and any(layer.latent for _, layer in deployment.cached_layers):
            return _scaled_fp8_bytes(width)
        return width * value_bytes(deployment.model_dtype)


def _scaled_fp8_bytes(width: int) -> int:
    """FP8 values with a float32 scale for each 128."""
    return width + 4 * -(-width // 128)


@dataclass(frozen=True)
class LayerCase:
    """One kind of layer on one kind of device. A backend's rule returns why it cannot serve that, or None."""

    device: Device
    layer: LayerGeometry
    #: The stored format, or None for an unquantized cache.
    format: str | None
    deployment: Deployment

    @property
    def sm(self) -> int:
        """86 for sm_86, and 0 for devices of other makers."""
        return int(self.device.architecture[3:]) if self.device.capability else 0


Rule = Callable[[LayerCase], str | None]


def first_failure(*checks: tuple[object, str]) -> str | None:
    return next((reason for failed, reason in checks if failed), None)


def basics(case: LayerCase, formats: tuple[str, ...], library: str = "", float32: bool = False) -> str | None:
    return first_failure(
        (library in case.deployment.without, f"{library} is not installed"),
        (case.format not in (None, *formats), f"it cannot read {case.format}"),
        (case.deployment.model_dtype == "float32" and not float32, "it cannot run a float32 model"),
    )


def head_size(case: LayerCase, sizes: tuple[int, ...]) -> tuple[object, str]:
    return case.layer.key_dim not in sizes, f"it needs a head size in {list(sizes)}, not {case.layer.key_dim}"


def cases_of(deployment: Deployment, spec: CacheSpec) -> list[LayerCase]:
    return [
        LayerCase(device, layer, stored.name if stored.quantized else None, deployment)
        for device in deployment.rig.kinds
        for layer, stored in deployment.stored(spec)
    ]


def first_backend(candidates: Iterable[tuple[str, Rule]], cases: list[LayerCase]) -> tuple[str, dict[str, str]]:
    """The first backend that serves every layer on every device, and why each other one lost."""
    verdicts = {name: next(filter(None, map(rule, cases)), None) for name, rule in candidates}
    winner = next((name for name, reason in verdicts.items() if reason is None), None)
    if winner is None:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in verdicts.items())
        raise Unsupported(f"no attention backend can start with it ({reasons})")
    return winner, {name: reason or f"it ranks below {winner}" for name, reason in verdicts.items() if name != winner}


def single_vendor(engine: Engine, rig: Rig) -> str:
    vendors = sorted({device.vendor for device in rig.devices})
    if len(vendors) > 1:
        raise Unsupported(f"{engine.title} runs on one kind of device at a time, not on {' and '.join(vendors)}")
    if vendors[0] == "cpu" and engine.name == "sglang" and rig.devices[0].instruction_set:
        raise Unsupported(f"kvpack has no facts about {engine.title} on {rig.devices[0].name}")
    if vendors[0] not in ("nvidia", "amd", "cpu"):
        raise Unsupported(f"kvpack has no facts about {engine.title} on {vendors[0]}")
    return vendors[0]


def check_formats(engine: Engine, deployment: Deployment, stored: list[LayerFormat], known: Container[str]) -> None:
    """The servers keep keys and values alike, and do not convert between unquantized types."""
    old = next((device for device in deployment.rig.devices if device.before_ampere), None)
    for entry in stored:
        if foreign := next((method.name for method in (entry.keys, entry.values) if method.name not in known), None):
            raise Unsupported(f"{engine.title} has no format with the numerics of {foreign}")
        if entry.keys.name != entry.values.name:
            raise Unsupported(f"{engine.title} stores keys and values in one format")
        if old and "bfloat16" in (entry.name, deployment.model_dtype):
            raise Unsupported(f"bfloat16 needs sm_80 or newer, and {old} is older")
        if not entry.quantized and entry.name != deployment.model_dtype:
            raise Unsupported(
                f"an unquantized cache must have the dtype that the model runs in, which is {deployment.model_dtype} "
                f"unless you pass --dtype {entry.name}"
            )


def common_args(deployment: Deployment, parallel_flags: tuple[str, str, str], size_flags: tuple[str, str]) -> list[str]:
    """`size_flags` are the engine's names for the context and the batch."""
    rig = deployment.rig
    # Left to themselves, the servers would narrow float32.
    args = [] if deployment.model_dtype == deployment.saved_dtype != "float32" else ["--dtype", deployment.model_dtype]
    for flag, size in zip(parallel_flags, (rig.tensor, rig.pipeline, rig.data), strict=True):
        args += [flag, str(size)] if size > 1 else []
    for flag, count in zip(size_flags, (deployment.context, deployment.batch), strict=True):
        args += [flag, str(count)] if count else []
    return args


def check_attention(deployment: Deployment) -> None:
    """kvpack's attention stands in for a server's only where it is known to do the same."""
    if unread := deployment.model.unread:
        raise Unsupported(
            f"kvpack did not read {', '.join(map(quoted, unread))} in the config, which may change attention"
        )
    if deployment.model.position_bias:
        raise Unsupported("kvpack's kernels add no position bias, such as this model's ALiBi")
