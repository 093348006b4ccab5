"""Another connector for a MultiConnector. Like NIXL's it has a handshake, and it does nothing else."""

from vllm.distributed.kv_transfer.kv_connector.v1 import base


class Greeting(base.KVConnectorHandshakeMetadata):
    pass


class Nothing(base.KVConnectorMetadata):
    pass


class Greeter(base.KVConnectorBase_V1):
    def get_handshake_metadata(self):
        return Greeting()

    def set_xfer_handshake_metadata_pp_aware(self, metadata):
        self.heard = metadata

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return Nothing()

    def ignore(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc = ignore


class Receiver(Greeter, base.SupportsHMA):
    """As on a decode server, it loads all of a prompt that was prefilled elsewhere. What arrives is wrong KV."""

    def __init__(self, *arguments, kv_cache_config=None):
        super().__init__(*arguments)
        self._loads = []

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_remote = (request.kv_transfer_params or {}).get("do_remote_prefill")
        return (request.num_prompt_tokens - num_computed_tokens, True) if is_remote else (0, False)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if request.kv_transfer_params:
            request.kv_transfer_params["do_remote_prefill"] = False
        if num_external_tokens:
            self._loads.append((request.request_id, request.kv_transfer_params.get("fails")))

    def build_connector_meta(self, scheduler_output):
        orders = Nothing()
        orders.loads, self._loads = self._loads, []
        return orders

    def get_transfer_results(self, finished_req_ids):
        loads = self._get_connector_metadata().loads
        ended, failed = {name for name, _ in loads}, {name for name, fails in loads if fails}
        return base.KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def request_finished_all_groups(self, request, block_ids):
        return False, None
