"""What an enabled model knows, and how its attention is switched over and back."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import EncoderDecoderCache, PreTrainedConfig

from kvpack.calibration import RuinCheck, load_calibration
from kvpack.integrations.transformers.attention.function import UNFUSED
from kvpack.integrations.transformers.attention.latent import Expander
from kvpack.integrations.transformers.attention.names import NAME_FOR, STOCK_OF, AttentionName
from kvpack.integrations.transformers.cache import PackedCache
from kvpack.integrations.transformers.enabling.mixes import mix_widths
from kvpack.integrations.transformers.enabling.probe import Findings, probe
from kvpack.integrations.transformers.reader import unquantized_recipe
from kvpack.integrations.transformers.recipe import Recipe, as_it_runs
from kvpack.planning import Plan
from kvpack.plumbing.files import FilePath
from kvpack.plumbing.notices import logger
from kvpack.plumbing.private_transformers import EXPAND, attention_of, set_attention, supports_sdpa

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
    findings: Findings = field(default_factory=Findings)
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
    _said: set[str] = field(default_factory=set)

    def start(self, model: Any, plan: Plan, follows_model: bool) -> None:
        self.switch_attention(model)
        if plan.spec.needs_measuring:  # only what the probe has seen to be right is measured
            self.recipe = unquantized_recipe(plan)
            self.verify(model)
            self.recipe = self._recipe_for(model, self.recipe.plan, log=True)
        else:
            self.recipe = replace(self._recipe_for(model, plan, log=True), follows_model=follows_model)
            self.verify(model)

    def equip(self, cache: Any, model: Any) -> None:
        """Give a cache that was made from a config, in whatever format, what only the model knows."""
        if not isinstance(cache, PackedCache) or (own := cache.recipe).ruin_check is not None:
            return
        if cache.batch.columns.count:
            cache.batch.recipe = replace(own, by_token=self.by_token) if own.by_token != self.by_token else own
            return
        name = own.plan.kv_cache_dtype
        recipe = self.recipe if name == self.recipe.plan.kv_cache_dtype else self._other_recipes.get(name)
        if recipe is None:
            plan = as_it_runs(own.plan, checkpoint=self.recipe.plan.checkpoint)
            recipe = self._other_recipes[name] = self._recipe_for(model, plan, log=False)
        if any(recipe.plan.layers[index].format is None for index in cache.windows):
            recipe = replace(recipe, plan=as_it_runs(own.plan, spec=recipe.plan.spec))
        calibration = own.calibration if own.own_scales else recipe.calibration
        cache.batch.recipe = replace(recipe, calibration=calibration, follows_model=own.follows_model)

    def restore_rope_deltas(self, model: Any, cache: Any) -> None:
        """transformers keeps them on the model, though they belong to the tokens in a cache."""
        deltas = cache.rope_deltas if isinstance(cache, PackedCache) and cache.batch.columns.count else None
        if deltas is not None and self.keeps_rope_deltas is not None:
            model.get_submodule(self.keeps_rope_deltas).rope_deltas = deltas.to(model.device)

    def goes_round(self, cause: str, topic: str | None = None) -> None:
        self.say_once(topic or cause, f"This call does not use kvpack's cache, because {cause}.")

    def say_once(self, topic: str, sentence: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("%s", sentence)

    def switch_attention(self, model: Any) -> None:
        self.configs = []
        for config in _decoder_configs(model):
            name = STOCK_OF.get(attention_of(config), attention_of(config))
            self.configs.append((config, name))
            if name not in NAME_FOR:
                stock = "sdpa" if supports_sdpa(model) and name is not None else "eager"
                if name is not None:
                    logger.info("kvpack's kernels and %s attention replace %s in the decoder.", stock, name)
                name = stock
            set_attention(config, AttentionName(NAME_FOR[name]))
        for name, module in model.named_modules():
            if hasattr(module, "kv_cache") and hasattr(module, "k_scale"):  # it would round before our update
                self.override(module, "quantization_enabled", False)
            if hasattr(type(module), EXPAND) and EXPAND not in vars(module):
                self.override(module, EXPAND, Expander(module))
            if hasattr(module, "rope_deltas"):
                self.keeps_rope_deltas = name
        self.parameters = list(inspect.signature(model.forward).parameters)

    def verify(self, model: Any) -> None:
        """Probe the model, and have the recipe's plan say what really runs."""
        found = probe(model, [config for config, _ in self.configs], self.recipe)
        if self.by_token and found.slow:
            raise ValueError(
                f"score_through_cache needs fused attention, which {len(found.slow)} layers of {type(model).__name__} "
                "lack. Leave it out, and score one token in each forward pass."
            )
        for warning in found.warnings:
            logger.warning("%s", warning)
        plan = as_it_runs(self.recipe.plan, stored_by=found.stored_by, slow=found.slow, warnings=found.warnings)
        self.findings, self.recipe = found, replace(self.recipe, plan=plan, ruin_check=RuinCheck(found.fused))
        self.apply_findings()

    def apply_findings(self) -> None:
        """Mark the model with what the last probe found. This runs no forward pass, so it cannot fail."""
        for config, _ in self.configs if self.findings.traceable else ():
            set_attention(config, str.__str__(attention_of(config)))
        for module in self.findings.unfused:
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
            if attention_of(config) in STOCK_OF:  # unless the user has chosen another since
                set_attention(config, stock)

    def _recipe_for(self, model: Any, plan: Plan, log: bool) -> Recipe:
        """The one place where a plan gets this model's scales and statistics, and a mix its widths."""
        plan = as_it_runs(plan, spec=mix_widths(model, plan))
        files = {"quantization_param_path": self.quantization_param_path, "calibration": self.calibration}
        layers = load_calibration(plan, **files, tensors=model.named_parameters(), log=log)
        return Recipe(plan, layers, ruin_check=RuinCheck(self.findings.fused), by_token=self.by_token)


def decoder_cache(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def _decoder_configs(model: Any) -> list[PreTrainedConfig]:
    """Those that the decoder's layers and masks read. A vision tower or an encoder with its own is left alone."""
    decoder = model.get_decoder()
    found = [model.config, model.config.get_text_config(decoder=True)]
    found += [getattr(module, "config", None) for module in (decoder if decoder is not None else model).modules()]
    text = found[1]
    others = [getattr(model.config, name, None) for name in model.config.sub_configs]
    skipped = {id(config) for config in others if config is not text} if decoder is model else set()
    return list({id(c): c for c in found if isinstance(c, PreTrainedConfig) and id(c) not in skipped}.values())
