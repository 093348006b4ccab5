"""Starting vLLM's model runner in a rank, and taking its KV cache as the rank's pool."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from kvtide.core.pages.keys import Key, digest
from kvtide.engines.eos import read_eos_tokens
from kvtide.errors import InputError, first_line
from kvtide.layout.groups import Layout
from kvtide.memory.pool import Pool
from kvtide_service.actors.hosting import Hosted, Load, Loaded
from kvtide_service.connectors.identity import settings_digest
from kvtide_service.connectors.parameters import parameters_digest
from kvtide_service.vllm_engine.engine import FIRST_BLOCK, VllmEngine
from kvtide_service.vllm_engine.layout import CANNOT_SHIFT, USE_CONNECTOR

if TYPE_CHECKING:
    from kvtide_service.vllm_engine.internals import Cache, ModelRunner

VERSIONS = "0.33.0", "0.36.0"
# vLLM's null block, and one more: vLLM reserves room for a sequence's last token, whose KV is never written.
EXTRA_BLOCKS = FIRST_BLOCK + 1
ATTENTION_MANAGERS = {"FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager"}
CANNOT_SEED = (
    "seed is set, but vLLM runs this model with its V1 runner, whose random numbers cannot be resumed after a "
    "suspension. Leave seed out, or install vLLM 0.36, which has only the V2 runner."
)
ENVIRONMENT = {
    "VLLM_KV_CACHE_LAYOUT": "BLHNC",  # blocks outermost, so that a block's KV for all layers is one page
    "VLLM_COMPUTE_NANS_IN_LOGITS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # or vLLM's CPU platform would put the worker in another process
    "VLLM_CONFIGURE_LOGGING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def load_vllm(load: Load) -> Loaded:
    check_version()
    started_s = time.time()
    set_environment(load.device)
    from kvtide_service.vllm_engine import internals  # vLLM reads some of its variables as it is imported

    layout = load.model.layout
    with _vllm_refusals():
        config = _config(load)
        v2 = internals.is_v2(config)
        config.scheduler_config.async_scheduling &= v2  # kvtide does not send what V1 needs in order to run ahead
        runner, cache = internals.start(config)
    if not config.scheduler_config.enable_chunked_prefill:
        raise InputError(f"--engine vllm cannot run this model, which must see a prompt at once. {USE_CONNECTOR}")
    # Requests without a seed draw from these generators. vLLM has given them fixed seeds, so a rank that restarts would
    # repeat its earlier samples.
    torch.seed()
    np.random.seed()
    memory = _pool_memory(cache, layout)
    identity = _identity(config, runner, cache, layout, started_s)
    eos_tokens = read_eos_tokens(load.settings.model)

    def build(pool: Pool) -> Hosted:
        engine = VllmEngine(runner.launch, load.settings.max_batch_size)
        return Hosted(
            engine,
            partial(engine.apply, pool),
            identity,
            eos_tokens,
            CANNOT_SHIFT,
            gives_logprobs=True,
            cannot_seed="" if v2 else CANNOT_SEED,
            launch=engine.launch if config.scheduler_config.async_scheduling else None,
            forward_empty=runner.execute_empty,
        )

    return Loaded(build, memory)


def set_environment(device: str) -> None:
    """Set the variables in ENVIRONMENT. Those that the user has set keep their values."""
    for name, value in (ENVIRONMENT | ({"VLLM_TARGET_DEVICE": "cpu"} if device == "cpu" else {})).items():
        os.environ.setdefault(name, value)


def check_version() -> None:
    advice = f"Install {' or '.join(VERSIONS)} on every node, as `pip install 'kvtide[vllm]'` does."
    try:
        found = version("vllm").partition("+")[0]
    except PackageNotFoundError:
        raise InputError(f"--engine vllm needs vLLM, which is not installed. {advice}") from None
    if found not in VERSIONS:
        raise InputError(f"--engine vllm has not been tested with vLLM {found}. {advice} Or: {USE_CONNECTOR}")


@contextmanager
def _vllm_refusals() -> Iterator[None]:
    """Turn vLLM's complaint about a setting into one line, with advice that holds under kvtide."""
    try:
        yield
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"vLLM cannot start: {first_line(ValueError(cause))}.") from None
    except ValueError as error:
        if "VLLM_KV_CACHE_LAYOUT" not in str(error):
            raise
        # vLLM advises a layout with the layers outermost, which kvtide cannot use.
        cause = first_line(error).partition(". ")[0]
        raise InputError(
            f"vLLM's attention backend cannot keep all layers of a block together: {cause}. Try another --block-size, "
            f"or another --attention-backend in --vllm-args. Or: {USE_CONNECTOR}"
        ) from None


def _config(load: Load) -> Any:
    """Return vLLM's config for a rank. Raises InputError if vLLM sees the model otherwise than kvtide does."""
    from kvtide_service.vllm_engine.arguments import own_arguments, parse_arguments

    layout = load.model.layout
    (page_bytes,) = layout.page_bytes
    cache_bytes = load.pool_bytes and (load.pool_bytes // page_bytes + EXTRA_BLOCKS) * page_bytes
    given = parse_arguments(load.settings.vllm_args, own_arguments(load.settings, load.model, cache_bytes))
    if load.settings.expert_parallel:
        check_experts(given, load.device)
    config = given.create_engine_config()
    config.parallel_config.data_parallel_rank_local = 0  # Ray shows a rank only its own GPU
    if not load.settings.expert_parallel:
        config.parallel_config.data_parallel_index = load.rank  # so that no two ranks write one compile cache
    model = config.model_config
    if given.async_scheduling:  # vLLM turns it off on a CPU, where it gains nothing but can be tested
        config.scheduler_config.async_scheduling = True
    if (device := config.device_config.device_type) != load.device:
        raise InputError(f"this vLLM runs on {device}, and the rank on {load.device}. Set --device {device}.")
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        raise InputError(f"--engine vllm runs only causal language models. {USE_CONNECTOR}")
    if (size := config.cache_config.block_size) != layout.block_size:
        raise InputError(f"vLLM runs this model only with blocks of {size} tokens. Set --block-size {size}.")
    if (size := model.get_vocab_size()) != layout.vocab_size:
        raise InputError(f"vLLM's vocabulary has {size:,} tokens, and config.json's has {layout.vocab_size:,}.")
    # vLLM's reference MLA on a CPU turns chunked prefill off for every model, though it can do it.
    config.scheduler_config.enable_chunked_prefill |= load.device == "cpu" and model.use_mla
    return config


def check_experts(arguments: Any, device: str) -> None:
    if not arguments.create_model_config().is_moe:
        raise InputError("--expert-parallel needs a mixture of experts, and this model is dense. Leave it out.")
    if device == "cpu" and arguments.worker_cls == "auto":
        raise InputError("--expert-parallel needs GPUs: vLLM's CPU kernels expect every expert on every rank.")


def _pool_memory(cache: "Cache", layout: Layout) -> Tensor:
    """Check that each of vLLM's blocks is one page, and return the bytes of its cache that the pool may use."""
    (page_bytes,) = layout.page_bytes
    if len(cache.managers) != 1 or cache.managers[0] not in ATTENTION_MANAGERS or cache.needs_zeroing:
        kept = " and ".join(cache.managers) or "no manager"
        raise InputError(f"--engine vllm cannot run this model, whose KV vLLM keeps with {kept}. {USE_CONNECTOR}")
    storage = cache.layers[0].untyped_storage()
    for layer in cache.layers:
        block_bytes = layer.stride(0) * layer.element_size()
        if layer.untyped_storage().data_ptr() != storage.data_ptr() or len(layer) != cache.blocks:
            raise InputError("vLLM's KV cache is not one array of blocks. Unset VLLM_KV_CACHE_LAYOUT.")
        if block_bytes != page_bytes:
            raise InputError(
                f"vLLM's blocks lie {block_bytes:,} bytes apart, and by config.json a block takes {page_bytes:,}. "
                "Set --kv-dtype fp8 if the checkpoint asks for that, unset VLLM_KV_CACHE_LAYOUT, and override no "
                f"shape in --vllm-args. Or: {USE_CONNECTOR}"
            )
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return whole[FIRST_BLOCK * page_bytes :][: (cache.blocks - EXTRA_BLOCKS) * page_bytes]


def _identity(config: Any, runner: "ModelRunner", cache: "Cache", layout: Layout, started_s: float) -> Key:
    """Return a digest of the weights, of every setting of vLLM's that changes KV, and of the form of a page."""
    from kvtide_service.connectors.vllm.settings import describe

    described = describe(config, "", started_s, has_state=False)
    weights = described.files_key or parameters_digest([runner.model])
    if weights is None:
        raise InputError(
            "neither the model's files nor its parameters tell which weights vLLM has loaded, so cached KV could be "
            "another model's. Give --model a folder or a hub name, and leave --load-format out of --vllm-args."
        )
    forms = [(layer.dtype, layer.shape[1:], layer.stride(), layer.storage_offset()) for layer in cache.layers]
    # vLLM chooses some RoPE frequencies by the longest sequence.
    return digest(
        b"hosted vllm", weights, described.settings, settings_digest(cache.backends, forms, layout.max_seq_len)
    )
