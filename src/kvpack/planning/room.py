"""The memory that the weights leave to the cache on each device."""

from dataclasses import dataclass

from kvpack.planning.engines.base import Deployment
from kvpack.planning.hardware.detection import host_memory
from kvpack.planning.model.weights import Weights

#: The rest of a device is left to activations and the runtime.
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Room:
    weights: Weights | None
    #: The bytes of each device. None if that of any is unknown.
    memory: tuple[int, ...] | None
    #: The devices that one copy of the weights is spread over.
    shards: int
    tensor: int

    @property
    def weights_per_device(self) -> int:
        return self.weights.size // self.shards if self.weights else 0

    def free(self, share: float = USABLE_SHARE) -> list[int]:
        """On each stage's fullest device, and below zero where the weights overflow. Empty if it is unknown."""
        stages: dict[int, list[int]] = {}
        for device, size in enumerate(self.memory or ()):
            stages.setdefault(device % self.shards // self.tensor, []).append(size)
        return [int(min(sizes) * share) - self.weights_per_device for sizes in stages.values()]


def measure_room(deployment: Deployment, weights: Weights | None, memory: int | None) -> Room:
    """`memory` is the bytes of each device, in place of what it is known to have."""
    rig = deployment.rig
    hosts = [device for device in rig.devices if device.vendor == "cpu" and device.present]
    share = host_memory() // len(hosts) if hosts and memory is None else None
    sizes = tuple(memory or (share if device in hosts else device.memory) or 0 for device in rig.devices)
    return Room(weights, sizes if all(sizes) else None, rig.tensor * rig.pipeline, rig.tensor)
