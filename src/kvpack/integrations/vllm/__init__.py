"""The vLLM plugin: the directive policy, and the pack formats in vLLM's own block pool. See docs/vllm.md."""

from kvpack.integrations.vllm.plugin import register

__all__ = ["register"]
