"""The connector for vLLM: `kv_connector_module_path` names this package, and `kv_connector` names KVTideConnector."""

from kvtide_service.connectors.vllm.connector import KVTideConnector

__all__ = ["KVTideConnector"]
