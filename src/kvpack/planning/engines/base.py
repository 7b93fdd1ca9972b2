"""What the planner asks of an engine: can it run this cache here, on which backend, and with which flags."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise

from kvpack.backends.selection import Choice, Request, choose_backend
from kvpack.methods import CacheSpec, KVCacheQuantMethodBase, LayerFormat
from kvpack.planning.capacity import Share
from kvpack.planning.hardware.devices import Device
from kvpack.planning.hardware.rig import Rig
from kvpack.planning.model.checkpoint import Checkpoint
from kvpack.planning.model.directive import Directive
from kvpack.planning.model.layers import LayerGeometry, ModelGeometry, value_bytes
from kvpack.planning.model.weights import Weights

DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class Deployment:
    """A model on some devices, under an engine. Deciding reads nothing else."""

    engine: "Engine"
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
    #: Whether the question is also what fits. Only then are the devices' memory and the weights looked up.
    sized: bool = False
    #: None if their size is unknown.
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

    @property
    def layouts(self) -> list["Deployment"]:
        """This one, then the others that its devices allow if there is a job and no parallel size was named."""
        others = (replace(self.rig, tensor=t, pipeline=p, data=d) for t, p, d in self.rig.alternatives if self.has_job)
        return [self, *(replace(self, rig=rig) for rig in others)]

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

    def stored(self, spec: CacheSpec) -> dict[tuple[LayerGeometry, LayerFormat], int]:
        """Each different pair of a layer and its format, and how many layers there are of it."""
        if not spec.exceptions:  # most specs, and a comparison asks about dozens
            return {(layer, spec.default): count for layer, count in self._layer_counts.items()}
        return Counter((layer, spec.for_layer(index)) for index, layer in self.cached_layers)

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


class Unsupported(ValueError):
    """The engine cannot run a format here. The message is a clause that says why."""


class Engine(ABC):
    name: str
    title: str
    version: str
    #: It is a server that shards heads over devices and runs float32 checkpoints in 16 bits.
    serves = False
    reads_gguf = False
    #: Its environment can measure a model for a mix.
    measures = True
    #: Its formats that kvpack's registry lacks.
    own_methods: tuple[KVCacheQuantMethodBase, ...] = ()
    #: The model types that it refuses to run in float16.
    no_float16: tuple[str, ...] = ()
    #: Of an engine that stops unless one sequence of its longest context fits: what makes it shorten that instead.
    shorter_context_flags: tuple[str, ...] = ()
    #: The families whose recurrent state it keeps in the model's dtype, unless the config names another.
    narrows_state_of: tuple[str, ...] = ()

    @abstractmethod
    def launch_for(self, deployment: Deployment, spec: CacheSpec) -> Launch:
        """Raises `Unsupported`."""

    @abstractmethod
    def command(self, deployment: Deployment, model: str, args: list[str]) -> list[str]:
        """With these flags, and those that select the devices."""

    @abstractmethod
    def cache_bytes(self, deployment: Deployment, share: Share, context: int, batch: int) -> int:
        """What it must have on one device to hold `batch` sequences of `context` tokens at once."""

    def parse(self, kv_cache_dtype: object) -> CacheSpec:
        return CacheSpec.parse(kv_cache_dtype)

    def missing_libraries(self) -> set[str]:
        return set()

    def why_not_directive(self, deployment: Deployment) -> str | None:
        """Why the engine would not do what the checkpoint means, even though it has the format."""
        return None

    def why_not_load(self, deployment: Deployment) -> str | None:
        """Why its command would refuse this checkpoint or this context, whatever the format."""
        longest = deployment.model.max_context
        if longest and (deployment.context or 0) > longest:
            return f"{self.title} takes no context above the {longest:,} tokens of the model"
        return None

    def weight_dtype(self, deployment: Deployment) -> str:
        """What unquantized weights are held in."""
        return deployment.model_dtype

    def device_variables(self, rig: Rig) -> dict[str, str]:
        return {}

    def room(self, deployment: Deployment, device: Device) -> int:
        """What it has of a device for the weights and the cache. The rest is left to activations and the runtime."""
        return int((deployment.memory_share or 0.9) * (device.memory or 0))

    def holds(self, deployment: Deployment, share: Share, budget: int, context: int, batch: int) -> bool:
        return self.cache_bytes(deployment, share, context, batch) <= budget

    def reported_tokens(self, deployment: Deployment, share: Share, budget: int, context: int) -> int | None:
        """Its own count of what fits, where that is not the length of the sequences that do."""
        return None

    def budget_flags(self, budget: int, tokens: int | None) -> list[str]:
        """What limits its cache on each device to these bytes, which hold these tokens."""
        return []

    def index_bytes(self, deployment: Deployment) -> int:
        """Of one token's key in one layer of a sparse-attention indexer."""
        return deployment.model.index_dim * value_bytes(deployment.model_dtype)


def stated(*flags: tuple[str, object]) -> list[str]:
    """The words of those flags that have a value."""
    return [word for flag, value in flags if value for word in (flag, str(value))]


def first_failure(*checks: tuple[object, str]) -> str | None:
    return next((reason for failed, reason in checks if failed), None)
