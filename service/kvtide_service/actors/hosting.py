"""Loading a rank's engine, in two steps: the pool can be sized only once the weights are in place."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import NamedTuple

from torch import Tensor

from kvtide.core.pages.pool import Effect
from kvtide.engines.checking import CheckingEngine
from kvtide.engines.engine import Engine
from kvtide.engines.runner import Launch
from kvtide.errors import InputError
from kvtide.layout.groups import Dtype
from kvtide.memory.pool import Pool
from kvtide_service.settings.config import Settings
from kvtide_service.settings.sizing import Model


class Hosted(NamedTuple):
    """An engine and what it supports, as a factory's `build` function returns it.

    - `apply` carries out the core's edits to the pool. `kvtide.ops.effects.apply_effect` does so for kvtide's formats.
    - `identity` goes into every cache key, so it must change whenever the KV would.
    - `cannot_shift` and `cannot_seed`, if set, are the messages that refuse a request with `shift_keep` or a seed.
    - With `gives_logprobs`, the engine fills in `Sampled.logprobs` whenever `batch.wants_logprobs` is set, for example
      with `kvtide.engines.sampling.logprobs_of`. If it leaves them out, the request fails. Without the flag, requests
      for logprobs are refused.
    - `launch(batch)` issues a step and returns a function that waits for its result. The rank then schedules the next
      step while the device runs this one. `kvtide.engines.runner.Pipeline` lists what that asks of the engine.
    - `forward_empty` runs the collectives of one forward pass with no batch, for --expert-parallel. The ranks are
      `torch.distributed`'s default process group by the time that the factory is called.

    `Engine.forward` says where recurrent state is read and written.
    """

    engine: Engine
    apply: Callable[[Effect], None]
    identity: bytes
    eos_tokens: tuple[int, ...] = ()
    cannot_shift: str = ""
    gives_logprobs: bool = False
    cannot_seed: str = ""
    launch: Launch | None = None
    forward_empty: Callable[[], None] | None = None


Build = Callable[[Pool], Hosted]


class Load(NamedTuple):
    """What a rank is to load."""

    settings: Settings
    model: Model
    device: str
    threads: int
    pool_bytes: int | None  # None if it is to be measured
    rank: int = 0


class Loaded(NamedTuple):
    build: Build
    memory: Tensor | None = None  # for the pool, if the engine allocates that itself


def _transformers(name: str, dtype: Dtype, device: str) -> Build:
    from kvtide.engines.hf import TransformersEngine, load_model  # slow, so only this engine imports it
    from kvtide.ops.effects import apply_effect

    model = load_model(name, dtype, device)

    def build(pool: Pool) -> Hosted:
        engine = TransformersEngine(model, pool)
        cannot_shift = ""
        try:
            model.rope()
        except InputError as error:
            cannot_shift = str(error)
        apply = partial(apply_effect, engine.kv)
        return Hosted(engine, apply, engine.identity, model.eos_tokens, cannot_shift, gives_logprobs=True)

    return build


def _checking(name: str, dtype: Dtype, device: str) -> Build:
    if device != "cpu":
        raise InputError("the checking engine runs on CPUs only. Set --device cpu.")

    def build(pool: Pool) -> Hosted:
        engine = CheckingEngine(pool.layout, pool.bytes.numpy())
        return Hosted(engine, engine.apply, b"checking", gives_logprobs=True)

    return build


ENGINES: dict[str, Callable[[str, Dtype, str], Build]] = {"transformers": _transformers, "checking": _checking}


def load_engine(engine: str, name: str, dtype: Dtype, device: str) -> Build:
    """Call the factory of `engine`, which is a name in ENGINES or `package.module:factory`."""
    try:
        factory = ENGINES.get(engine) or resolve_name(engine)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load --engine {engine}: {error}. Install it on every node.") from None
    return factory(name, dtype, device)


def load_rank(load: Load) -> Loaded:
    settings = load.settings
    if settings.engine == "vllm":
        from kvtide_service.vllm_engine.load import load_vllm

        return load_vllm(load)
    return Loaded(load_engine(settings.engine, settings.model, load.model.dtype, load.device))
