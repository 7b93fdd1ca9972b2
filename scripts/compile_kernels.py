"""Compiles the Triton kernels that the planner selects, without a GPU, and checks what the code needs.

With no options this covers every target, format, head size, model dtype and height of a query tile, which takes hours
of CPU time. The order is shuffled, so a run that is cut short is a fair sample, and Triton's cache makes it resumable.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import sys
from collections.abc import Iterable, Iterator

from offline_compiler import Case, Resources, compile_launch, launches_of, resources_of

import kvpack
from kvpack.backends.triton.runner import INTERPRETED
from kvpack.backends.triton.tuning import ARCHITECTURES, architecture_named
from kvpack.methods import available_methods

#: name -> the last fields of a `Case`. A latent has DeepSeek's shape, whatever the head size.
STEPS = {"decode": (4, 1), "wide-decode": (16, 1), "prompt": (4, 512), "latent": (128, 1, "balance", True)}
LATENT_DIM = 512
#: One kernel serves every mix, so one stands for all.
MIX = "pack2+3+4+5+6+8+4+4"
FORMATS = (*(method.name for method in available_methods() if method.kernel_format), MIX)
HEAD_DIMS = (64, 128, 256)
DTYPES = ("bfloat16", "float16", "float32")

#: What users ask for: target, format, head size, the checkpoint's dtype and step.
Request = tuple[str, str, int, str, str]

SAMPLE: list[Request] = [
    ("sm_70", "fp8_e4m3", 128, "bfloat16", "decode"),
    ("sm_70", "pack2", 64, "float16", "decode"),
    ("sm_75", "fp8_e4m3", 256, "float16", "decode"),
    ("sm_75", "bfloat16", 64, "float16", "prompt"),
    ("sm_80", "fp8_e5m2", 128, "bfloat16", "decode"),
    ("sm_80", "pack8", 64, "float16", "decode"),
    ("sm_86", "nvfp4", 256, "bfloat16", "decode"),
    ("sm_89", "fp8_e4m3", 64, "bfloat16", "prompt"),
    ("sm_90", "pack4", 128, "bfloat16", "decode"),
    ("sm_90", "fp8_e4m3", 128, "bfloat16", "decode"),
    ("sm_90", "int8", 128, "bfloat16", "wide-decode"),
    ("sm_100", "mxfp4", 128, "bfloat16", "decode"),
    ("sm_120", "float32", 64, "float32", "decode"),
    ("sm_120", "float16", 128, "float16", "decode"),
    ("gfx90a", "fp4_mx_block16", 256, "float16", "decode"),
    ("gfx90a", "int8", 64, "bfloat16", "prompt"),
    ("gfx942", "fp8_e4m3", 128, "bfloat16", "decode"),
    ("gfx942", "pack3", 64, "bfloat16", "decode"),
    ("sm_86", "pack5", 64, "bfloat16", "prompt"),
    ("sm_75", "pack6", 64, "float16", "decode"),
    ("sm_90", "pack4", 128, "bfloat16", "latent"),
    ("sm_89", MIX, 64, "bfloat16", "decode"),
]


def planned_cases(requests: Iterable[Request]) -> Iterator[Case]:
    """The planner decides the backend, the format and the dtype that the model runs in."""
    for target, name, head_dim, dtype, step in requests:
        group, *rest = STEPS[step]
        config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 1024, "torch_dtype": dtype}
        config |= {"num_attention_heads": 8 * group, "num_key_value_heads": 8, "head_dim": head_dim}
        plan = kvpack.plan(config, target, name, log=False)
        (layer,) = plan.layers
        if layer.backend != "triton":
            raise ValueError(f"The plan runs {name} on {target} with the {layer.backend} backend: {plan.rejected}")
        if step != "latent":
            yield Case(target, layer.format.name, layer.geometry.key_dim, plan.model_dtype, group, *rest)
        elif name != MIX:
            yield Case(target, layer.format.name, LATENT_DIM, plan.model_dtype, group, *rest)


def faults_of(case: Case, used: Resources) -> list[str]:
    architecture, faults = architecture_named(case.target), []
    attends = used.kernel in ("attend_pages", "finish_attention", "finish_step")
    if used.shared_bytes > architecture.shared_bytes:
        faults.append(f"needs {used.shared_bytes} bytes of shared memory, of {architecture.shared_bytes}")
    if used.spilled_bytes and case.tokens == 1 and not case.latent:
        faults.append(f"spills {used.spilled_bytes} bytes in decode")
    if used.kernel == "attend_pages" and (not used.wide_loads or used.narrow_tiles):
        faults.append(f"loads pages in small pieces: {', '.join(used.narrow_tiles)}")
    if used.narrow_strides:
        faults.append(f"multiplies {', '.join(used.narrow_strides)} in 32 bits")
    # float32 rows are multiplied at full precision, which not every card's matrix cores offer.
    in_float32 = case.format == "float32" if used.kernel == "attend_pages" else case.dtype == "float32"
    if attends and architecture.operands and not in_float32 and not used.matrix_instructions:
        faults.append("uses no tensor cores")
    # Any other conversion rounds twice, does not saturate, or is AMD's own variant of FP8.
    if wrong := [name for name in used.fp8_conversions if name not in _exact_conversions(case.target)]:
        faults.append(f"converts FP8 with {', '.join(wrong)}")
    if (
        used.kernel == "attend_pages"
        and case.format == "fp8_e4m3"
        and architecture.reads_fp8 != bool(used.fp8_conversions)
    ):
        faults.append("does not convert FP8 as the table says")
    return [f"{used.kernel} {fault}" for fault in faults]


def _exact_conversions(target: str) -> set[str]:
    kinds = ("e4m3x2", "e5m2x2") if target.startswith("sm_") else ()
    return {name for kind in kinds for name in (f"cvt.rn.f16x2.{kind}", f"cvt.rn.satfinite.{kind}.f32")}


def check(case: Case) -> tuple[str, list[str]]:
    """A line for the report, and the faults."""
    try:
        kernels = [resources_of(compile_launch(launch, case)) for launch in launches_of(case)]
    except Exception as error:  # the compiler raises many kinds
        return str(case), [f"does not compile: {error!r}"]
    sizes = ", ".join(f"{used.kernel} {used.registers}/{used.shared_bytes // 1024}" for used in kernels)
    return f"{case}: {sizes}", [fault for used in kernels for fault in faults_of(case, used)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    axes = {"target": ARCHITECTURES, "format": FORMATS, "head-dim": HEAD_DIMS, "dtype": DTYPES, "step": STEPS}
    for flag, values in axes.items():
        kind, default = int if flag == "head-dim" else str, list(values)
        choices, words = default if flag in ("dtype", "step") else None, " ".join(map(str, default))
        parser.add_argument(
            f"--{flag}", type=kind, nargs="+", default=default, choices=choices, help=f"default: {words}"
        )
    parser.add_argument("--sample", action="store_true", help="only those of the cases that CI compiles")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    args = parser.parse_args()
    if INTERPRETED:
        parser.error("TRITON_INTERPRET must not be set.")

    requests = itertools.product(args.target, args.format, args.head_dim, args.dtype, args.step)
    try:
        cases = list(dict.fromkeys(planned_cases(each for each in requests if each in SAMPLE or not args.sample)))
    except ValueError as error:
        parser.error(str(error))
    random.Random(0).shuffle(cases)
    print("For each kernel: registers / KiB of shared memory")
    failed = 0
    with multiprocessing.Pool(max(min(args.jobs, len(cases)), 1)) as pool:
        for line, faults in pool.imap(check, cases):
            print("\n    FAULT: ".join([line, *faults]), flush=True)
            failed += bool(faults)
    print(f"{len(cases) - failed} of {len(cases)} cases passed.")
    return int(failed > 0 or not cases)


if __name__ == "__main__":
    sys.exit(main())
