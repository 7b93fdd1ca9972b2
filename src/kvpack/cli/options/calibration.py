"""The flags that name files of scales and statistics."""

import argparse


def add_calibration_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quantization-param-path", metavar="FILE", help="static scales for FP8 and NVFP4, as SGLang reads them"
    )
    parser.add_argument("--calibration", metavar="FILE", help="scales and head statistics from `kvpack calibrate`")
