"""The answer to a plan's question: whether the job fits, the command that runs it, or why that would be refused."""

import os

from kvpack.planning.engines.base import stated
from kvpack.planning.fitting import what_is_unknown, why_nothing_fits
from kvpack.planning.policy import Decision
from kvpack.plumbing.text import quoted


def verdict(chosen: Decision, best: Decision | None) -> str:
    """It begins with Yes, No or Unknown."""
    deployment, name, footprint = chosen.deployment, chosen.spec.name, chosen.footprint
    request, answer, obstacle = deployment.request, footprint.holds_job, why_not_start(chosen)
    if deployment.engine.why_not_load(deployment) or (obstacle and answer is not False and not best):
        word, finding = "No", f"{obstacle}."
    elif answer and not obstacle:
        word, finding = "Yes", f"{request} fit in {name} on {deployment.rig}."
    elif best:
        problem = obstacle if answer else f"{name} holds only {footprint.holding}"
        word, finding = f"Yes, in {best.spec.name}", f"{request} fit on {best.deployment.rig}, but {problem}."
    else:
        word, finding = "Unknown" if what_is_unknown(deployment) else "No", why_nothing_fits(deployment)
    if unread := deployment.model.unread:
        doubt = f"kvpack did not read {quoted(unread[0])} in the config, which could change the cache"
        return f"Unknown: {doubt}. If it does not: {finding}"
    return f"{word}: {finding[0].lower() if finding.startswith(('The ', 'No ')) else finding[0]}{finding[1:]}"


def fit_warnings(chosen: Decision, best: Decision | None) -> list[str]:
    """Without a context or a batch, only the weights are judged."""
    deployment, footprint = chosen.deployment, chosen.footprint
    if not footprint.free or footprint.holds_job or not (deployment.has_job or min(footprint.free) <= 0):
        return []
    if footprint.holds_job is None or min(footprint.free) <= 0:
        return [why_nothing_fits(deployment)]
    better = best and f"{best.spec.name} does: pass --kv-cache-dtype {best.spec.name}"
    return [
        f"{deployment.request} do not fit in {chosen.spec.name}, which holds {footprint.holding}. "
        + (f"{better}, or fit." if better else why_nothing_fits(deployment))
    ]


def command_for(chosen: Decision) -> list[str]:
    deployment = chosen.deployment
    engine, checkpoint, longest = deployment.engine, deployment.checkpoint, deployment.model.max_context
    flags = chosen.launch.args + stated(("--revision", checkpoint.hub_name and deployment.revision))
    if engine.serves and checkpoint.needs_own_code:
        flags += ["--trust-remote-code"]
    if deployment.weights and (footprint := chosen.footprint).free:
        if deployment.context is None and longest and not footprint.fits(longest, 1):
            flags += engine.shorter_context_flags
        # On a CPU the servers would take their share of all the machine's memory, whatever was planned for.
        if deployment.memory_given and deployment.rig.on_cpu and footprint.fits(1, 1):
            flags += engine.budget_flags(min(footprint.free), footprint.tokens(*deployment.job))
    name = checkpoint.name
    return engine.command(deployment, os.path.join(".", name) if name.startswith("-") else name, flags)


def why_not_start(chosen: Decision) -> str | None:
    """Only what is certain counts, so memory is judged by all of it. llama.cpp can read its weights from disk."""
    deployment = chosen.deployment
    engine, rig, weights = deployment.engine, deployment.rig, deployment.weights
    if obstacle := chosen.launch.obstacle or engine.why_not_load(deployment):
        return obstacle
    if not (weights and rig.memory) or engine.reads_gguf:
        return None
    # A server gives each device the same share of the weights, and transformers fills each as far as it goes.
    smallest = min(device.memory or 0 for device in rig.devices)
    whole = smallest * rig.tensor * rig.pipeline if engine.serves else rig.memory
    if weights.size >= whole:
        return "the weights are larger than the devices' memory"
    context = deployment.context if engine.shorter_context_flags else None
    if context and chosen.footprint.total_bytes(context, 1) > whole - weights.size:
        return f"{engine.title} needs room for one sequence of {context:,} tokens"
    return None
