"""The OpenAI-compatible endpoint of `kvpack serve --engine transformers`.

A request goes through `fields`, `prompting`, `engines` (with `sampling` and `stored`), `answers` and `replies`.
"""
