"""The answer to a plan's question: whether the job fits, the command that runs it, or why that would be refused."""

import os

from kvpack.planning.engines.base import Deployment, Engine
from kvpack.planning.fitting import Fit, fits, holding, what_is_unknown, where, why_nothing_fits
from kvpack.planning.footprint import Footprint
from kvpack.planning.policy import Decision
from kvpack.plumbing.text import quoted


def verdict(engine: Engine, deployment: Deployment, decision: Decision, best: Fit | None) -> str:
    """It begins with Yes, No or Unknown."""
    name, request, answer = decision.spec.name, deployment.request, fits(engine, deployment, decision.spec)
    obstacle = why_not_start(engine, deployment, decision)
    if engine.why_not_load(deployment) or (obstacle and answer is not False and not best):
        word, finding = "No", f"{obstacle}."
    elif answer and not obstacle:
        word, finding = "Yes", f"{request} fit in {name} on {where(deployment)}."
    elif best:
        problem = obstacle if answer else f"{name} holds only {holding(engine, deployment, decision.spec)}"
        word = f"Yes, in {best.spec.name}"
        finding = f"{request} fit on {where(best.deployment)}, but {problem}."
    else:
        finding = why_nothing_fits(engine, deployment)
        word = "Unknown" if what_is_unknown(engine, deployment) else "No"
    if unread := deployment.model.unread:
        doubt = f"kvpack did not read {quoted(unread[0])} in the config, which could change the cache"
        return f"Unknown: {doubt}. If it does not: {finding}"
    return f"{word}: {finding[0].lower() if finding.startswith(('The ', 'No ')) else finding[0]}{finding[1:]}"


def fit_warnings(engine: Engine, deployment: Deployment, decision: Decision, best: Fit | None) -> list[str]:
    """Without a context or a batch, only the weights are judged."""
    footprint, name = Footprint(engine, deployment, decision.spec), decision.spec.name
    if footprint.free and min(footprint.free) <= 0:
        return [why_nothing_fits(engine, deployment)]
    if not (deployment.has_job and footprint.free) or (answer := fits(engine, deployment, decision.spec)):
        return []
    if answer is None:
        return [why_nothing_fits(engine, deployment)]
    better = best and f"{best.spec.name} is the most faithful format that does: pass --kv-cache-dtype {best.spec.name}"
    return [
        f"{deployment.request} do not fit in {name}, which holds {holding(engine, deployment, decision.spec)}. "
        + (f"{better}, or fit." if better else why_nothing_fits(engine, deployment))
    ]


def command_for(engine: Engine, deployment: Deployment, decision: Decision) -> list[str]:
    checkpoint, longest = deployment.checkpoint, deployment.model.max_context
    flags = list(engine.command_flags(deployment, decision.launch))
    if checkpoint.hub_name and deployment.revision:
        flags += ["--revision", deployment.revision]
    if engine.serves and checkpoint.needs_own_code:
        flags += ["--trust-remote-code"]
    if deployment.weights and (footprint := Footprint(engine, deployment, decision.spec)).free:
        if deployment.context is None and longest and not footprint.fits(longest, 1):
            flags += engine.shorter_context_flags
        # On a CPU the servers would take their share of all the machine's memory, whatever was planned for.
        if deployment.memory_given and deployment.rig.devices[0].vendor == "cpu" and footprint.fits(1, 1):
            flags += engine.budget_flags(min(footprint.free), footprint.tokens(*deployment.job))
    if deployment.memory_share and engine.share_flag:
        flags += [engine.share_flag, f"{deployment.memory_share:g}"]
    name = checkpoint.name
    return engine.command(os.path.join(".", name) if name.startswith("-") else name, flags)


def why_not_start(engine: Engine, deployment: Deployment, decision: Decision) -> str | None:
    """Only what is certain counts, so memory is judged by all of it. llama.cpp can read its weights from disk."""
    rig, weights = deployment.rig, deployment.weights
    if obstacle := decision.launch.obstacle or engine.why_not_load(deployment):
        return obstacle
    if not (weights and rig.memory) or engine.reads_gguf:
        return None
    # A server gives each device the same share of the weights, and transformers fills each as far as it goes.
    whole = (
        min(device.memory or 0 for device in rig.devices) * rig.tensor * rig.pipeline if engine.serves else rig.memory
    )
    if weights.size >= whole:
        return "the weights are larger than the devices' memory"
    context = deployment.context if engine.shorter_context_flags else None
    if context and Footprint(engine, deployment, decision.spec).total_bytes(context, 1) > whole - weights.size:
        return f"{engine.title} needs room for one sequence of {context:,} tokens"
    return None
