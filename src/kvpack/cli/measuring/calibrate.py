"""`kvpack calibrate`: static scales for FP8 and NVFP4, and head statistics for the pack formats."""

import argparse
from dataclasses import replace

from kvpack.cli.console.output import print_json, print_table, print_text
from kvpack.cli.measuring.subject import add_measuring_arguments, open_checkpoint, passages_for, significant
from kvpack.cli.options.arguments import positive_int
from kvpack.measuring.passages import Text
from kvpack.methods import CacheSpec
from kvpack.plumbing.file_kinds import CALIBRATION
from kvpack.plumbing.files import check_writable
from kvpack.plumbing.notices import progress_bar

EXAMPLE = "kvpack calibrate HuggingFaceTB/SmolLM2-135M-Instruct --output scales.json --output scales.safetensors"

FP8_LARGEST, FP4_LARGEST = 448.0, 6.0
MOST_RANKS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        action="append",
        required=True,
        metavar="FILE",
        help="a .safetensors file has the scales as checkpoint tensors, for vLLM; any other is SGLang's JSON. "
        "kvpack reads both. Repeat it to write both",
    )
    add_measuring_arguments(parser, passages=16, steps=None)
    parser.add_argument(
        "--kv-cache-dtype", default="fp8_e4m3", metavar="FORMAT", help="what the scales are for (default: fp8_e4m3)"
    )
    parser.add_argument(
        "--engine",
        type=str.lower,
        choices=("kvpack", "vllm", "sglang"),
        default="kvpack",
        help="matters only for nvfp4, where SGLang expects scales that are 6 times smaller",
    )
    parser.add_argument(
        "--tensor-parallel-size", type=positive_int, default=1, metavar="N", help="the ranks in SGLang's file"
    )
    parser.add_argument("--scales-only", action="store_true", help="leave out the head statistics, which are large")


def run(args: argparse.Namespace) -> None:
    spec = CacheSpec.parse(args.kv_cache_dtype)
    if args.tensor_parallel_size > MOST_RANKS:
        raise ValueError(f"--tensor-parallel-size can be at most {MOST_RANKS}, not {args.tensor_parallel_size}.")
    for path in args.output:
        check_writable(path, CALIBRATION)
    text = Text.for_searching() if args.text is None else Text.read(args.text)

    from kvpack.calibration.file import is_safetensors, write_calibration
    from kvpack.measuring.calibrate import calibrate, checkpoint_tensors

    source = open_checkpoint(args)
    plan, passages = source.plan(spec), passages_for(source, text, args.context, args.passages)
    largest_code = FP8_LARGEST * (FP4_LARGEST if (spec.name, args.engine) == ("nvfp4", "sglang") else 1)

    with source.reading() as reader, progress_bar("Calibrating", len(passages)) as advance:
        layers = calibrate(reader, plan, passages, largest_code, advance)
    if args.scales_only:
        layers = [layer and replace(layer, balance=None, query_moment=None) for layer in layers]
    for path in args.output:
        write_calibration(path, plan, layers, checkpoint_tensors(reader.model, layers), args.tensor_parallel_size)

    tokens = sum(map(len, passages))
    scales = {index: (float(found.key_scale), float(found.value_scale)) for index, found in enumerate(layers) if found}
    with_statistics = sum(layer is not None and layer.balance is not None for layer in layers)
    if args.json:
        by_layer = [
            {"layer": index, "key_scale": keys, "value_scale": values} for index, (keys, values) in scales.items()
        ]
        about = {"model": args.model, "text": args.text, "tokens": tokens, "outputs": args.output}
        print_json(
            about | {"largest_code": largest_code, "layers_with_statistics": with_statistics, "layers": by_layer}
        )
        return
    print_table(
        ["layer", "largest key", "largest value", "key scale", "value scale"],
        [
            [str(index), *(significant(scale * factor) for factor in (largest_code, 1) for scale in pair)]
            for index, pair in scales.items()
        ],
        left=(),
    )
    counts = f"Scales for {len(scales)} layers and head statistics for {with_statistics}"
    print_text(f"\n{counts}, from {tokens:,} tokens of {text.name}.")
    for path in args.output:
        engine = "checkpoint tensors for vLLM" if is_safetensors(path) else "--quantization-param-path for SGLang"
        print_text(f"Wrote {path}: --calibration for kvpack, and {engine}.")
