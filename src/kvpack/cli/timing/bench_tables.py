"""The tables that `kvpack bench` prints."""

from __future__ import annotations

from dataclasses import astuple
from typing import TYPE_CHECKING

from kvpack.cli.console.output import format_bytes, print_table, print_text

if TYPE_CHECKING:
    from kvpack.bench.attention import CaseResult
    from kvpack.bench.gpu import BreakEven
    from kvpack.bench.model import ModelTiming
    from kvpack.bench.steps import StepTiming


def print_machine(machine: dict[str, str]) -> None:
    kernels = f", {machine['instruction_set']} kernels" if machine["instruction_set"] else ""
    print_text(f"{machine['device']}{kernels}, torch {machine['torch']}")


def print_case(result: CaseResult) -> None:
    case = result.case
    print_text(
        f"\n{case.shape}, {case.context:,} tokens, batch {case.batch}, {case.threads} threads; "
        f"memory reads at {result.memory_gb_per_s:.1f} GB/s"
    )
    print_table(
        ["cache", "backend", "bits/value", "ms/layer", "speed", "GB/s", "of memory", "error"],
        [
            [
                timing.name,
                timing.backend,
                f"{timing.bits_per_value:.2f}",
                f"{timing.ms_per_layer:.3f}",
                f"{timing.speedup:.2f}x",
                f"{timing.payload_gb_per_s:.1f}",
                f"{timing.share_of_memory_speed:.0%}",
                f"{timing.error:.2%}",
            ]
            for timing in result.peers + result.formats
        ],
        left=(0, 1),
    )


def print_break_even(crossings: list[BreakEven]) -> None:
    def tokens(each: BreakEven) -> str:
        return "not reached" if each.context is None else f"{each.context:,}{' or fewer' * each.at_most}"

    print_text("\nThe context from which a format is as fast as the fastest 16-bit attention")
    rows = [[each.name, each.shape, str(each.batch), tokens(each)] for each in crossings]
    print_table(["cache", "shape", "batch", "tokens"], rows, left=(0, 1))


def print_steps(name: str, timings: list[StepTiming]) -> None:
    print_text(f"\nMilliseconds for a server's layer of 32/8x128 in {name}, with its writes")
    rows = [
        [kernels, str(batch), f"{context:,}", *(f"{ms:.3f}" for ms in times)]
        for kernels, batch, context, *times in map(astuple, timings)
    ]
    print_table(["kernels", "batch", "context", "quiet step", "one seals", "staggered mean", "prompt"], rows)


def print_model(timings: list[ModelTiming]) -> None:
    print_table(
        ["cache", "context", "tokens/s", "speed", "prompt s", "of stock", "peak memory", "cache size", "reload s"],
        [
            [
                timing.name,
                f"{timing.context:,}",
                f"{timing.tokens_per_second:.1f}",
                f"{timing.speedup:.2f}x",
                f"{timing.prompt_seconds:.2f}",
                f"{timing.prompt_time_ratio:.2f}x",
                format_bytes(timing.peak_bytes),
                format_bytes(timing.cache_bytes),
                "" if timing.load_seconds is None else f"{timing.load_seconds:.3f}",
            ]
            for timing in timings
        ],
        keys=2,
    )
