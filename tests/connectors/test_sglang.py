"""The backend between SGLang's real cache controller, with its threads and host pool, and the real service."""

import math
import threading
from contextlib import ExitStack
from importlib.metadata import version
from types import SimpleNamespace

import msgspec
import psutil
import pytest
import torch
from benchmarks.peers.sglang_stand_ins import stand_in

from connectors.service import host_pid, serve_engines, settled, socket_name, stopped
from connectors.sglang_servers import BACKEND
from kvtide.core.protocol.connector import Load
from serving import prompt, until

stand_in()

from sglang.srt.lora.lora_registry import LoRARef  # noqa: E402
from sglang.srt.managers.cache_controller import HiCacheController  # noqa: E402
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool  # noqa: E402
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost  # noqa: E402
from sglang.srt.mem_cache.utils import get_hash_str  # noqa: E402
from sglang.srt.runtime_context import get_context, get_parallel  # noqa: E402
from sglang.srt.sampling.sampling_params import SamplingParams  # noqa: E402

from kvtide_service.connectors.sglang.requests import EngineRequest  # noqa: E402
from kvtide_service.connectors.sglang.settings import HARMLESS, KeyParts  # noqa: E402

PAGE, TOKENS = 16, 128
seeds = iter(range(1000))


class Instance:
    def __init__(self, model, socket, layout="page_first", tp_rank=0, wait_s=30, page=PAGE, **arguments):
        given = get_context().override_server_args(model_path=str(model), tp_size=2, **arguments).install()
        for name, value in arguments.items():  # as on the command line
            msgspec.Struct.__setattr__(given, name, value)
        self.model, self.page = str(model), page
        ranks = dict.fromkeys(("pp_rank", "attn_cp_rank", "attn_dcp_rank", "attn_dp_rank"), 0)
        get_parallel().override_permanently(tp_rank=tp_rank, attn_tp_rank=tp_rank, **ranks)
        device = MHATokenToKVPool(512, page, torch.bfloat16, 3, 64, 4, "cpu", False, enable_alt_stream=False)
        sizes = {"device_capacity_tokens": 512, "start_layer": 0, "end_layer": 4}
        self.host = MHATokenToKVPoolHost(device._mha_buffer_info(), 2.0, 0, page, layout, pin_memory=False, **sizes)
        self.host.kv_buffer.normal_()
        self.controller = HiCacheController(
            *(PagedTokenToKVPoolAllocator(512, page, torch.bfloat16, "cpu", device, False), self.host, page, None),
            threading.Event(),
            io_backend="direct",
            storage_backend="dynamic",
            prefetch_threshold=PAGE,
            model_name="a name",
            storage_backend_extra_config=BACKEND | {"kvtide": {"socket": socket, "wait_s": wait_s}},
        )

    def pages(self, places):
        return torch.stack([self.host.get_data_page(int(place)) for place in places[:: self.page]])

    def write(self, tokens):
        """Returns the pages that it has stored."""
        places = self.host.alloc(len(tokens))
        self.controller.write_storage(places, tokens, get_hash_str(tokens, None, page_size=self.page))
        return self.pages(places)[: self.controller.ack_backup_queue.get(timeout=30).completed_tokens // self.page]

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
def start(served, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: math.inf)  # as if each instance were a new process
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


def test_pages_of_one_token_are_shared(start, tmp_path):
    """That is SGLang's default."""
    tokens, disk = prompt(next(seeds), 300), ("--disk-path", tmp_path / "disk", "--disk-size", "64MiB")
    with serve_engines(socket_name(), *disk) as served:
        writer, reader = (start(page=1, socket=served.socket) for _ in range(2))
        until(lambda: all(each.controller.storage_backend._client.session for each in (writer, reader)), 120)
        written = writer.write(tokens)
        assert len(written) == len(tokens)
        assert torch.equal(writer.read(tokens), written)
        assert torch.equal(reader.read(tokens), written)
        assert served.client.describe().block_size == 1


@pytest.mark.parametrize(
    "difference",
    [
        {"content": "others"},
        {"layout": "layer_first"},
        {"tp_rank": 1},
        {"model_loader_extra_config": '{"pattern": "other-{rank}.safetensors"}'},
        {"modelopt_quant": "fp8"},
        {"enable_quant_communications": True},
    ],
    ids=str,
)
def test_instances_whose_bytes_differ_share_nothing(start, difference):
    writer, tokens = start(), prompt(next(seeds), TOKENS)
    writer.write(tokens)
    assert writer.read(tokens) is not None
    assert start(**difference).read(tokens) is None


def test_settings_that_leave_the_bytes_alone_keep_the_key_that_disks_already_have(start):
    released = {
        "0.5.23": "c30ff8698350057f90d49eed23477aa69ae272de02f0a6fdbb8f0bb4535ca469",
        "1.0.1": "585a8ccf6a5c4b3a38e6f65a5364ecc0cba9058df4872ce8b2bbe92f0e2337a0",
    }[version("sglang")]
    harmless = {"port": 1, "chunked_prefill_size": 64, "attention_backend": "triton", "hicache_ratio": 3.0}
    for instance in start(), start(**harmless):
        assert instance.controller.storage_backend._client._attach.served.model_key.hex() == released


@pytest.mark.parametrize("namespace", ["model", "parallel", "memory", "mm", "lora", "exec.kernel", "exec.new", "new"])
def test_a_setting_that_a_later_sglang_adds_is_not_taken_for_harmless(namespace):
    assert not HARMLESS.fullmatch(f"{namespace}.kv_rotation")


@pytest.mark.parametrize("replicated", [True, False])
def test_the_workers_of_an_mla_model_have_one_key_only_if_their_kv_is_replicated(start, replicated):
    config = vars(start().controller.storage_config) | {"is_mla_model": True, "is_rank_replicated": replicated}
    parts = (KeyParts(SimpleNamespace(**config | {"tp_rank": rank}), "", torch.empty(1)) for rank in (0, 1))
    assert len({part.files_key("", True) for part in parts}) == (1 if replicated else 2)


@pytest.mark.parametrize("setting", ["quantization_param_path", "speculative_draft_model_path"])
def test_kv_scales_and_a_draft_model_are_known_by_their_content(start, tmp_path_factory, setting):
    folder, tokens = tmp_path_factory.mktemp("other"), prompt(next(seeds), TOKENS)

    def with_file(content):
        return start(**{setting: str(weights(folder, content) / "model.safetensors")})

    with_file("old").write(tokens)
    assert with_file("old").read(tokens) is not None
    assert with_file("newer").read(tokens) is None


def test_files_that_have_changed_since_the_process_started_do_not_name_its_weights(start, monkeypatch):
    tokens = prompt(next(seeds), TOKENS)
    start().write(tokens)
    monkeypatch.undo()
    assert start().read(tokens) is None


@pytest.mark.parametrize("sign", ["flush", "new version"])
def test_without_the_parameters_the_first_sign_of_a_change_ends_its_sharing(start, sign):
    instance, tokens = start(), prompt(next(seeds), TOKENS)
    instance.write(tokens)
    assert instance.read(tokens) is not None
    if sign == "flush":
        instance.host.clear()
    else:
        get_context().override("test", weight_version="2")
    assert instance.read(tokens) is None
    assert len(instance.write(prompt(next(seeds), TOKENS))) == 0


def test_clearing_the_backend_empties_the_store_and_sharing_goes_on(served, start):
    served.client.invalidate(everything=True)  # the other tests' models
    one, other, tokens = start(), start(), prompt(next(seeds), TOKENS)
    other.write(tokens)
    one.controller.storage_backend.clear()
    assert one.read(tokens) is None
    until(lambda: settled(served) == 0)
    assert other.read(tokens) is None
    written = one.write(tokens)
    assert one.read(tokens) is not None  # so the tier has published them
    assert torch.equal(other.read(tokens), written)


def test_an_adapter_that_is_loaded_at_the_start_is_known_by_its_content(start, tmp_path_factory):
    folder, tokens = tmp_path_factory.mktemp("adapter"), prompt(next(seeds), TOKENS)

    def with_adapter(content):
        return start(lora_paths=[LoRARef("id", "mine", str(weights(folder, content)))])

    with_adapter("old").write(tokens)
    assert with_adapter("old").read(tokens) is not None
    assert with_adapter("newer").read(tokens) is None


def test_invalidating_the_model_reaches_it(served, start):
    served.client.invalidate(everything=True)  # the other tests' models
    instance, tokens = start(), prompt(next(seeds), TOKENS)
    instance.write(tokens)
    assert instance.read(tokens) is not None
    served.client.invalidate(model=instance.model)
    assert instance.read(tokens) is None
    until(lambda: settled(served) == 0)


def test_a_kvtide_that_is_absent_or_hangs_is_a_miss(served, start):
    alone, instance, tokens = start(socket=socket_name()), start(wait_s=1), prompt(next(seeds), TOKENS)
    assert (len(alone.write(tokens)), alone.read(tokens)) == (0, None)
    instance.write(tokens)
    with stopped(host_pid(served)):
        assert instance.read(tokens) is None
    until(lambda: instance.read(tokens) is not None)


@pytest.mark.parametrize("stop", [{}, {"stop": "a"}, {"stop_regex": "a+"}])
def test_a_request_that_ignores_eos_has_an_exact_length_unless_text_can_stop_it(stop):
    sampling = SamplingParams(ignore_eos=True, **stop)
    request = SimpleNamespace(rid="", cache_salt="", sampling_params=sampling, origin_input_ids=[1], output_ids=[])
    assert Load.of([EngineRequest(request).load()], 0, 0, 0, paused=False).exact.tolist() == [not stop]
