"""The arguments of every command that loads a model."""

import argparse

from kvpack.cli.options.arguments import thread_count


def add_model_arguments(
    parser: argparse.ArgumentParser,
    default_dtype: str = "float32 on a CPU, and the checkpoint's on a GPU",
    spreads: bool = False,
) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument(
        "--dtype",
        default="auto",
        help=f"what the model runs in: float32, float16 or bfloat16 (default: {default_dtype})",
    )
    several = "or several GPUs, as in cuda:0,cuda:1" if spreads else "..."
    parser.add_argument(
        "--device", default="auto", help=f"cpu, cuda, cuda:1, {several} (default: a GPU if there is one)"
    )
    parser.add_argument("--threads", type=thread_count, metavar="N", help="CPU threads (default: torch's choice)")
