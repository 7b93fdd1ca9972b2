"""What an enabled model knows, and how its attention is switched over and back."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedConfig

from kvpack.calibration import RuinCheck, load_calibration
from kvpack.integrations.transformers.attention import UNFUSED
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.enabling.mixes import resolved
from kvpack.integrations.transformers.enabling.probe import Findings, amended, probe
from kvpack.integrations.transformers.latent import EXPAND, Expander
from kvpack.integrations.transformers.protocol import NAME_FOR, STOCK_OF, AttentionName
from kvpack.integrations.transformers.recipe import Recipe
from kvpack.planning import Plan
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.notices import logger

#: The attribute of an enabled model that holds its `Enabled`.
STATE = "_kvpack"


@dataclass
class Enabled:
    """It holds no reference to its model, which can then be copied, pickled and freed as before."""

    quantization_param_path: FilePath | None
    calibration: FilePath | None
    by_token: bool
    recipe: Recipe = field(init=False)
    #: The names of the positional parameters of the model's forward.
    parameters: list[str] = field(default_factory=list)
    fused_layers: list[int] = field(default_factory=list)
    #: The module that remembers how many positions its images saved, if there is one.
    keeps_rope_deltas: str | None = None
    cannot_compile: bool = False
    #: Forward passes in a row whose new cache was never used again.
    scoring_passes: int = 0
    #: The decoder's configs, each with the stock attention that it had.
    configs: list[tuple[Any, str | None]] = field(default_factory=list)
    handles: list[Any] = field(default_factory=list)
    _attributes: list[tuple[Any, str, list[Any]]] = field(default_factory=list)
    _other_recipes: dict[str, Recipe] = field(default_factory=dict)
    _traceable: bool = False
    _unfused: list[Any] = field(default_factory=list)
    _said: set[str] = field(default_factory=set)

    def recipe_for(self, model: Any, plan: Plan, log: bool) -> Recipe:
        """The one place where a plan gets this model's scales and statistics, and a mix its widths."""
        plan = resolved(model, plan)
        layers = load_calibration(
            plan,
            quantization_param_path=self.quantization_param_path,
            calibration=self.calibration,
            tensors=model.named_parameters(),
            log=log,
        )
        return Recipe(plan, layers, ruin_check=RuinCheck(self.fused_layers), by_token=self.by_token)

    def equip(self, cache: PackedCache, model: Any) -> None:
        """Give a cache that was made from a config, in whatever format, what only the model knows."""
        own = cache.recipe
        if own.ruin_check is not None:
            return
        if cache.batch.columns:
            cache.batch.recipe = replace(own, by_token=self.by_token) if own.by_token != self.by_token else own
            return
        name = own.plan.kv_cache_dtype
        recipe = self.recipe if name == self.recipe.plan.kv_cache_dtype else self._other_recipes.get(name)
        if recipe is None:
            plan = replace(own.plan, checkpoint=self.recipe.plan.checkpoint)
            recipe = self._other_recipes[name] = self.recipe_for(model, plan, log=False)
        if any(recipe.plan.layers[index].format is None for index in cache.batch.windows):
            recipe = replace(recipe, plan=resolved(model, own.plan))
        calibration = own.calibration if own.own_scales else recipe.calibration
        cache.batch.recipe = replace(recipe, calibration=calibration, follows_model=own.follows_model)

    def say_once(self, topic: str, sentence: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("%s", sentence)

    def switch_attention(self, model: Any) -> None:
        self.configs = []
        for config in _decoder_configs(model):
            name = STOCK_OF.get(config._attn_implementation, config._attn_implementation)
            self.configs.append((config, name))
            if name not in NAME_FOR:
                stock = "sdpa" if model._supports_sdpa and name is not None else "eager"
                if name is not None:
                    logger.info("kvpack's kernels and %s attention replace %s in the decoder.", stock, name)
                name = stock
            # The public setter would also switch vision towers and encoders.
            config._attn_implementation_internal = AttentionName(NAME_FOR[name])
        for name, module in model.named_modules():
            if hasattr(module, "kv_cache") and hasattr(module, "k_scale"):  # it would round before our update
                self.override(module, "quantization_enabled", False)
            if hasattr(type(module), EXPAND) and EXPAND not in vars(module):
                self.override(module, EXPAND, Expander(module))
            if hasattr(module, "rope_deltas"):
                self.keeps_rope_deltas = name
        self.parameters = list(inspect.signature(model.forward).parameters)

    def verify(self, model: Any) -> None:
        """Probe the model, and make the plan say what really runs."""
        name, plan, configs = type(model).__name__, self.recipe.plan, [config for config, _ in self.configs]
        if model.can_generate() and not model._supports_default_dynamic_cache():
            findings: Findings | None = Findings()
        else:
            findings = probe(model, configs, replace(self.recipe, ruin_check=RuinCheck(())))
        if findings is None:
            warnings = [f"{name} does not run on token ids alone, so kvpack could not check its layers beforehand."]
            plan = replace(plan, warnings=plan.warnings + warnings)
            self.fused_layers = [layer.index for layer in plan.layers if layer.format is not None]
        elif not findings.stored and plan.kv_cache_dtype != plan.model_dtype:
            raise ValueError(
                f"kvpack cannot store {plan.kv_cache_dtype} for {name}: it keeps a cache of its own kind in every "
                f"layer. Only {plan.model_dtype} runs, on that cache."
            )
        else:
            plan, warnings = amended(plan, findings)
            self.fused_layers = sorted(findings.fused)
            if self.by_token and (slow := findings.stored - findings.fused):
                raise ValueError(
                    f"score_through_cache needs fused attention, which {len(slow)} layers of {name} lack. "
                    "Leave it out, and score one token in each forward pass."
                )
            self._traceable = findings.traceable
        for warning in warnings:
            logger.warning("%s", warning)
        self.recipe = replace(self.recipe, plan=plan, ruin_check=RuinCheck(self.fused_layers))
        self._unfused = [module for module in model.modules() if vars(module).pop(UNFUSED, False)]
        self.apply_findings()

    def apply_findings(self) -> None:
        """Mark the model with what the last probe found. This runs no forward pass, so it cannot fail."""
        for config, _ in self.configs if self._traceable else ():
            config._attn_implementation_internal = str.__str__(config._attn_implementation)
        for module in self._unfused:
            self.override(module, UNFUSED, True)

    def override(self, owner: Any, name: str, value: Any) -> None:
        self._attributes.append((owner, name, [vars(owner)[name]] if name in vars(owner) else []))
        vars(owner)[name] = value

    def undo(self) -> None:
        while self.handles:
            self.handles.pop().remove()
        while self._attributes:
            owner, name, earlier = self._attributes.pop()
            vars(owner).pop(name, None)
            if earlier:
                vars(owner)[name] = earlier[0]
        while self.configs:
            config, stock = self.configs.pop()
            if config._attn_implementation in STOCK_OF:  # unless the user has chosen another since
                config._attn_implementation_internal = stock


def _decoder_configs(model: Any) -> list[PreTrainedConfig]:
    """Those that the decoder's layers and masks read. A vision tower or an encoder with its own is left alone."""
    decoder = model.get_decoder()
    found = [model.config, model.config.get_text_config(decoder=True)]
    found += [getattr(module, "config", None) for module in (decoder if decoder is not None else model).modules()]
    text = found[1]
    others = [getattr(model.config, name, None) for name in model.config.sub_configs]
    skipped = {id(config) for config in others if config is not text} if decoder is model else set()
    return list({id(c): c for c in found if isinstance(c, PreTrainedConfig) and id(c) not in skipped}.values())
