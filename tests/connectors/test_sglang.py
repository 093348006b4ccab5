"""The backend between SGLang's real cache controller, with its threads and host pool, and the real service."""

import threading
from contextlib import ExitStack

import pytest
import torch
from benchmarks.peers.sglang_stand_ins import stand_in

from connectors.service import host_pid, serve_engines, settled, socket_name, stopped
from serving import prompt, until

stand_in()

from sglang.srt.lora.lora_registry import LoRARef  # noqa: E402
from sglang.srt.managers.cache_controller import HiCacheController  # noqa: E402
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool  # noqa: E402
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost  # noqa: E402
from sglang.srt.mem_cache.utils import get_hash_str  # noqa: E402
from sglang.srt.runtime_context import get_context, get_parallel  # noqa: E402

PAGE, TOKENS = 16, 128
BACKEND = {"backend_name": "kvtide", "module_path": "kvtide_service.connectors.sglang", "class_name": "KVTideStorage"}
seeds = iter(range(1000))


class Instance:
    def __init__(self, model, socket, layout="page_first", tp_rank=0, wait_s=30, adapters=None):
        get_context().override_server_args(model_path=str(model), tp_size=2, lora_paths=adapters).install()
        ranks = dict.fromkeys(("pp_rank", "attn_cp_rank", "attn_dcp_rank", "attn_dp_rank"), 0)
        get_parallel().override_permanently(tp_rank=tp_rank, attn_tp_rank=tp_rank, **ranks)
        device = MHATokenToKVPool(512, PAGE, torch.bfloat16, 3, 64, 4, "cpu", False, enable_alt_stream=False)
        sizes = {"device_capacity_tokens": 512, "start_layer": 0, "end_layer": 4}
        self.host = MHATokenToKVPoolHost(device._mha_buffer_info(), 2.0, 0, PAGE, layout, pin_memory=False, **sizes)
        self.host.kv_buffer.normal_()
        self.controller = HiCacheController(
            *(PagedTokenToKVPoolAllocator(512, PAGE, torch.bfloat16, "cpu", device, False), self.host, PAGE, None),
            threading.Event(),
            io_backend="direct",
            storage_backend="dynamic",
            prefetch_threshold=PAGE,
            model_name="a name",
            storage_backend_extra_config=BACKEND | {"kvtide": {"socket": socket, "wait_s": wait_s}},
        )

    def pages(self, places):
        return torch.stack([self.host.get_data_page(int(place)) for place in places[::PAGE]])

    def write(self, tokens):
        """Returns the pages that it has stored."""
        places = self.host.alloc(len(tokens))
        self.controller.write_storage(places, tokens, get_hash_str(tokens, None, page_size=PAGE))
        return self.pages(places)[: self.controller.ack_backup_queue.get(timeout=30).completed_tokens // PAGE]

    def read(self, tokens):
        """Returns the pages that have arrived, or None. This is the part that SGLang's scheduler plays."""
        self.controller.prefetch("request", tokens)
        operation = self.controller.prefetch_hit_queue.get(timeout=30)
        if not operation.storage_hit_count:
            return None
        operation.host_indices = self.host.alloc(operation.storage_hit_count)
        self.controller.prefetch_buffer.put(operation)
        while not self.controller.ack_prefetch_queue.get(timeout=30).completed_req:
            pass
        return self.pages(operation.host_indices)


def weights(folder, content):
    (folder / "model.safetensors").write_text(content)
    return folder


@pytest.fixture(scope="module")
def served():
    with serve_engines(socket_name()) as served:
        yield served


@pytest.fixture
def start(served, tmp_path):
    with ExitStack() as instances:

        def start(content="weights", socket=served.socket, **settings):
            instance = Instance(weights(tmp_path, content), socket, **settings)
            instances.callback(instance.controller.detach_storage_backend)
            # The first may call before the service listens.
            until(lambda: socket != served.socket or instance.controller.storage_backend._client.session, 120)
            return instance

        yield start


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
def test_another_instance_reads_the_prefix_that_one_has_written(served, start, layout):
    writer, reader, tokens = start(layout=layout), start(layout=layout), prompt(next(seeds), TOKENS)
    written = writer.write(tokens)
    assert len(written) == TOKENS // PAGE
    assert torch.equal(until(lambda: [found] if (found := reader.read(tokens)) is not None else [])[0], written)
    assert torch.equal(reader.read(tokens[:96] + [9] * 32), written[:6])
    until(lambda: settled(served) >= written.nbytes)


@pytest.mark.parametrize("difference", [{"content": "others"}, {"layout": "layer_first"}, {"tp_rank": 1}], ids=str)
def test_instances_whose_bytes_differ_share_nothing(start, difference):
    writer, tokens = start(), prompt(next(seeds), TOKENS)
    writer.write(tokens)
    assert writer.read(tokens) is not None
    assert start(**difference).read(tokens) is None


def test_an_adapter_that_is_loaded_at_the_start_is_known_by_its_content(start, tmp_path_factory):
    folder, tokens = tmp_path_factory.mktemp("adapter"), prompt(next(seeds), TOKENS)

    def with_adapter(content):
        return start(adapters=[LoRARef("id", "mine", str(weights(folder, content)))])

    with_adapter("old").write(tokens)
    assert with_adapter("old").read(tokens) is not None
    assert with_adapter("newer").read(tokens) is None


def test_invalidating_the_model_reaches_it(served, start):
    instance, tokens = start(), prompt(next(seeds), TOKENS)
    instance.write(tokens)
    assert instance.read(tokens) is not None
    served.client.invalidate(model=served.client.describe().model)
    assert instance.read(tokens) is None
    until(lambda: settled(served) == 0)


def test_a_kvtide_that_is_absent_or_hangs_is_a_miss(served, start):
    alone, instance, tokens = start(socket=socket_name()), start(wait_s=1), prompt(next(seeds), TOKENS)
    assert (len(alone.write(tokens)), alone.read(tokens)) == (0, None)
    instance.write(tokens)
    with stopped(host_pid(served)):
        assert instance.read(tokens) is None
    until(lambda: instance.read(tokens) is not None)
