"""The settings of `plan` and `simulate`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from kvtide_service.settings.config import Sizing
from kvtide_service.settings.quantities import Size

_ONLY_FOR_AGENTS = {"conversations", "min_turns", "max_turns", "max_think_s", "subagents", "session_hints"}
_NOT_FOR_AGENTS = {"speedup", "sweep"}


class Planning(Sizing):
    host_tokens: int | None = Field(None, ge=0, description="The node's host tier in tokens, in place of --host-size.")
    isl: int | None = Field(None, ge=1, le=1 << 24, description="Tokens in each prompt; with --agents, in the last.")
    osl: int | None = Field(None, ge=1, le=1 << 24, description="Tokens in each answer.")
    concurrency: int | None = Field(
        None, ge=1, le=1 << 24, description="Requests at a time: clients that each send one when their last has ended."
    )
    agents: int | None = Field(
        None,
        ge=1,
        le=1 << 24,
        description="Conversations at a time. Each turn is sent when the last is answered and its think time is over.",
    )

    @model_validator(mode="after")
    def _one_kind_of_client(self) -> Self:
        if self.concurrency and self.agents:
            raise ValueError("--concurrency counts requests, and --agents conversations. Set one.")
        return self

    @model_validator(mode="after")
    def _one_host_size(self) -> Self:
        if self.host_tokens is not None and self.host_size is not None:
            raise ValueError("--host-tokens and --host-size say the same thing. Set one.")
        if self.host_tokens and self.host_tokens < self.block_size:
            raise ValueError(
                f"--host-tokens is {self.host_tokens}, less than one block of {self.block_size}. "
                "Raise it, or set --host-size for a size in bytes."
            )
        return self


class Simulation(Planning):
    trace: Path | None = Field(None, description="A trace of requests, in place of --isl and --osl.")
    trace_time_unit: Literal["s", "ms", "us", "ns"] | None = Field(
        None, description="The unit of a trace's times: s, ms, us or ns. By default what its format and values suggest."
    )
    trace_block_size: int | None = Field(
        None, ge=1, le=1 << 20, description="The tokens that each of a trace's ids stands for. By default what matches."
    )
    requests: int | None = Field(
        None, ge=1, le=10_000_000, description="How many. By default all of a trace, or 1,000."
    )
    conversations: int | None = Field(
        None, ge=1, le=1_000_000, description="With --agents: how many. By default all of a trace, or twice --agents."
    )
    min_turns: int = Field(1, ge=1, description="With --agents: leave out conversations with fewer turns that fit.")
    max_turns: int | None = Field(
        None, ge=1, le=100_000, description="With --agents: cut conversations to this many turns. With no trace, 20."
    )
    max_think_s: float | None = Field(
        None, ge=0, description="With --agents: the longest pause before a turn. With no trace, 10."
    )
    subagents: bool = Field(True, description="With --agents: replay WEKA's subagents, each as a conversation.")
    session_hints: bool = Field(False, description="With --agents: turns name their session, and say when it ends.")
    timeout_s: float | None = Field(None, gt=0, description="Give each request a deadline, this long after it is sent.")
    ramp_s: float = Field(0, ge=0, description="Seconds over which the clients start.")
    speedup: float = Field(1, gt=0, description="How much faster than recorded a trace arrives.")
    spread: float = Field(0, ge=0, le=4, description="Vary lengths around --isl and --osl: the sigma of a log-normal.")
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        le=1 << 24,
        description="A loose cap that requests declare. By default each declares its real length.",
    )
    draft_acceptance: float = Field(0.7, ge=0, le=1, description="The chance that a draft token is accepted.")
    step_ms: float = Field(30, gt=0, description="Cost model: a decode step.")
    prefill_rate: float = Field(30_000, gt=0, description="Cost model: prompt tokens a second, on top of the steps.")
    link_rate: Size = Field(
        Size(50 * 10**9), gt=0, description="Cost model: bytes a second between a rank and the host, each way."
    )
    kv_read_rate: Size | None = Field(
        None, gt=0, description="Cost model: bytes a second at which a step reads its KV."
    )
    attention_rate: float | None = Field(
        None, gt=0, description="Cost model: pairs a second of a prompt token and an earlier one that it attends to."
    )
    gpu: str | None = Field(
        None, description="Cost model: estimate the rates that are not set, for a GPU such as h100."
    )
    disk_size: Size | None = Field(None, description="A disk tier below the host tier, such as 2TiB.")
    disk_rate: Size = Field(
        Size(5 * 10**9), gt=0, description="Cost model: bytes a second that the disk reads or writes."
    )
    disk_latency_ms: float = Field(1, ge=0, description="Cost model: each read or write of the disk, beside its bytes.")
    lockstep: bool = Field(False, description="Cost model: ranks step together, at the pace of the slowest.")
    seed: int = Field(0, ge=0, description="For lengths and draft acceptance.")
    sweep: bool = Field(False, description="Show a trace's hit rate against memory, for both kinds of eviction.")
    plot: Path | None = Field(
        None, description="Draw occupancy and the queue over time, or the sweep, into this image file."
    )

    @field_validator("gpu")
    @classmethod
    def _is_a_gpu(cls, name: str | None) -> str | None:
        from kvtide.sim.gpus import GPUS  # loads numpy, which --help does without

        if name is not None and name.lower() not in GPUS:
            raise ValueError(f"use one of {', '.join(GPUS)}")
        return name and name.lower()

    @model_validator(mode="after")
    def _agents_flags_agree(self) -> Self:
        for name in sorted(self.model_fields_set & (_NOT_FOR_AGENTS if self.agents else _ONLY_FOR_AGENTS)):
            raise ValueError(f"--{name.replace('_', '-')} {'does not go with' if self.agents else 'needs'} --agents.")
        if self.max_turns and self.min_turns > self.max_turns:
            raise ValueError(f"--min-turns is {self.min_turns}, more than --max-turns. Lower it.")
        return self
