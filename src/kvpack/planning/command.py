"""The command that starts an engine with a plan and the whole request, and whether it is known to be refused."""

import os

from kvpack.methods import CacheSpec
from kvpack.planning.engines.base import Deployment, Engine, Launch
from kvpack.planning.footprint import Footprint
from kvpack.planning.room import Room


def command_for(
    engine: Engine, deployment: Deployment, spec: CacheSpec, launch: Launch, room: Room | None
) -> list[str]:
    checkpoint, longest = deployment.checkpoint, deployment.model.max_context
    flags = list(engine.command_flags(deployment, launch))
    if checkpoint.hub_name and deployment.revision:
        flags += ["--revision", deployment.revision]
    if engine.serves and checkpoint.needs_own_code:
        flags += ["--trust-remote-code"]
    if deployment.context is None and longest and room and room.memory:
        fitting = Footprint(engine, deployment, spec).longest_context(room.free(), 1)
        flags += engine.shorter_context_flags if fitting is not None and fitting < longest else ()
    name = checkpoint.name
    return engine.command(os.path.join(".", name) if name.startswith("-") else name, flags)


def why_not_start(
    engine: Engine, deployment: Deployment, spec: CacheSpec, launch: Launch, room: Room | None
) -> str | None:
    """Only what is certain counts, so memory is judged by all of a card. A CPU may have swap, and is not judged."""
    if obstacle := launch.obstacle or engine.why_not_load(deployment):
        return obstacle
    if not (room and room.memory) or any(device.vendor == "cpu" for device in deployment.rig.devices):
        return None
    free = room.free(share=1)
    # A server gives each device the same share of the weights, and transformers fills each as far as it goes.
    if (min(free) if engine.serves else sum(free)) <= 0:
        return "the weights are larger than the devices' memory"
    if engine.shorter_context_flags and deployment.context:
        footprint = Footprint(engine, deployment, spec)
        if footprint.most_sequences(free, deployment.context) == 0:
            return f"{engine.title} needs room for one sequence of {deployment.context:,} tokens"
    return None
