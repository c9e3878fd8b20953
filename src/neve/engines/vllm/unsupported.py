"""The backend of a vLLM that the plugin does not know. Loading it says so."""

from neve.engines.selection import check_version

check_version("vllm")
