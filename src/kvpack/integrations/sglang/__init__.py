"""The SGLang plugin: the directive policy, and the pack formats under SGLang's own scheduler. See docs/sglang.md."""

from kvpack.integrations.sglang.plugin import register

__all__ = ["register"]
