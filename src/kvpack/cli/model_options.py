"""The arguments of every command that loads a model."""

import argparse
import os

from kvpack.cli.arguments import positive_int

THREADS_PER_CPU = 16


def add_model_arguments(
    parser: argparse.ArgumentParser, default_dtype: str = "the checkpoint's, if that is fast here"
) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument(
        "--dtype",
        default="auto",
        help=f"what the model runs in: float32, float16 or bfloat16 (default: {default_dtype})",
    )
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    parser.add_argument("--threads", type=positive_int, metavar="N", help="CPU threads (default: torch's choice)")


def set_threads(args: argparse.Namespace) -> None:
    import torch

    if args.threads is not None:
        if args.threads > (limit := THREADS_PER_CPU * (os.cpu_count() or 1)):
            raise ValueError(f"--threads can be at most {limit} on this machine, not {args.threads}.")
        torch.set_num_threads(args.threads)
