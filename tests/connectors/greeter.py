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
