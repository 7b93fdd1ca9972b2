"""vLLM's connector for host memory, under its own name. vLLM finds it through `kv_connector_module_path`."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector

from kvpack.integrations.vllm.config import AFTER_HIT_KEY
from kvpack.methods.pages import PAGE_TOKENS


class OffloadingConnector(offloading_connector.OffloadingConnector):
    def _max_loadable_tokens(self, request: Any, num_computed_tokens: int) -> int:
        """vLLM would load all of a prompt but its last token. The open page would then lack its exact rows."""
        longest = request.num_tokens - max(self._vllm_config.additional_config[AFTER_HIT_KEY], 1)
        whole_pages = max(longest // PAGE_TOKENS * PAGE_TOKENS - num_computed_tokens, 0)
        limit = super()._max_loadable_tokens(request, num_computed_tokens)
        return whole_pages if limit is None else min(limit, whole_pages)
