"""The settings of `plan` and `simulate`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from kvtide_service.settings.config import Sizing
from kvtide_service.settings.quantities import Size

_ONLY_FOR_AGENTS = {"conversations", "min_turns", "max_turns", "max_think_s", "subagents", "session_hints"}
_NOT_FOR_AGENTS = {"speedup", "sweep"}


class Planning(Sizing):
    host_tokens: int | None = Field(
        None, ge=0, description="The size of the host tier in tokens, in place of --host-size."
    )
    isl: int | None = Field(
        None,
        ge=1,
        le=1 << 24,
        description="Input sequence length: the tokens in each prompt. With --agents, in the last turn's prompt.",
    )
    osl: int | None = Field(None, ge=1, le=1 << 24, description="Output sequence length: the tokens in each answer.")
    concurrency: int | None = Field(
        None,
        ge=1,
        le=1 << 24,
        description="The number of clients. Each sends a new request when its last one has ended.",
    )
    agents: int | None = Field(
        None,
        ge=1,
        le=1 << 24,
        description="The number of conversations at a time. Each sends its next turn once the last is answered and a "
        "think time has passed.",
    )

    @model_validator(mode="after")
    def _one_kind_of_client(self) -> Self:
        if self.concurrency and self.agents:
            raise ValueError("--concurrency counts requests, and --agents conversations. Set one.")
        return self

    @model_validator(mode="after")
    def _one_host_size(self) -> Self:
        if self.host_tokens is not None and self.host_size is not None:
            raise ValueError("--host-tokens and --host-size both set the size of the host tier. Set one.")
        if self.host_tokens and self.host_tokens < self.block_size:
            raise ValueError(
                f"--host-tokens is {self.host_tokens}, less than one block of {self.block_size}. "
                "Raise it, or set --host-size for a size in bytes."
            )
        return self


class Simulation(Planning):
    trace: Path | None = Field(None, description="A file of requests to replay, in place of --isl and --osl.")
    trace_time_unit: Literal["s", "ms", "us", "ns"] | None = Field(
        None,
        description="The unit of the trace's times: s, ms, us or ns. By default it is inferred from the format and "
        "the values.",
    )
    trace_block_size: int | None = Field(
        None,
        ge=1,
        le=1 << 20,
        description="The tokens that each block id in the trace stands for. By default it is inferred.",
    )
    requests: int | None = Field(
        None,
        ge=1,
        le=10_000_000,
        description="The number of requests. The default is the whole trace, or 1,000 without a trace.",
    )
    conversations: int | None = Field(
        None,
        ge=1,
        le=1_000_000,
        description="With --agents, the number of conversations. The default is the whole trace, or twice --agents "
        "without a trace.",
    )
    min_turns: int = Field(
        1, ge=1, description="With --agents, skip conversations that have fewer turns, once they have been cut."
    )
    max_turns: int | None = Field(
        None,
        ge=1,
        le=100_000,
        description="With --agents, cut conversations to this many turns. Without a trace the default is 20.",
    )
    max_think_s: float | None = Field(
        None,
        ge=0,
        description="With --agents, the longest think time before a turn. Without a trace the default is 10.",
    )
    subagents: bool = Field(
        True, description="With --agents, replay each subagent of a WEKA trace as its own conversation."
    )
    session_hints: bool = Field(
        False, description="With --agents, each turn names its session, and the last turn ends the session."
    )
    timeout_s: float | None = Field(
        None,
        gt=0,
        description="Give each request a deadline this many seconds after it is sent. An agent whose turn times out "
        "goes on to its next turn.",
    )
    ramp_s: float = Field(0, ge=0, description="Start the clients evenly over this many seconds.")
    speedup: float = Field(1, gt=0, description="Replay the trace this many times faster than it was recorded.")
    spread: float = Field(
        0, ge=0, le=4, description="Vary the lengths around --isl and --osl, by a log-normal with this sigma."
    )
    max_new_tokens: int | None = Field(
        None,
        ge=1,
        le=1 << 24,
        description="The output limit that every request declares, so that the scheduler cannot know its real length. "
        "By default each declares its real length.",
    )
    draft_acceptance: float = Field(0.7, ge=0, le=1, description="The probability that a draft token is accepted.")
    step_ms: float = Field(
        30, gt=0, description="Cost model: the milliseconds that a decode step takes, whatever its batch size."
    )
    prefill_rate: float = Field(
        30_000, gt=0, description="Cost model: prompt tokens computed per second. Their time is added to the step."
    )
    link_rate: Size = Field(
        Size(50 * 10**9),
        gt=0,
        description="Cost model: bytes per second between a GPU and host memory, in each direction.",
    )
    kv_read_rate: Size | None = Field(
        None,
        gt=0,
        description="Cost model: bytes per second at which a step reads its KV and recurrent state. By default "
        "reading takes no time.",
    )
    attention_rate: float | None = Field(
        None,
        gt=0,
        description="Cost model: query-key pairs per second in a prefill. A prompt of n tokens has n*n/2, or fewer "
        "with sliding windows. By default attention takes no time.",
    )
    gpu: str | None = Field(
        None, description="Cost model: estimate the rates that are not set, for a100, l40s, h100, h200, b200 or mi300x."
    )
    disk_size: Size | None = Field(None, description="Add a disk tier of this size, such as 2TiB.")
    disk_rate: Size = Field(
        Size(5 * 10**9), gt=0, description="Cost model: bytes per second of the disk, which reads and writes share."
    )
    disk_latency_ms: float = Field(
        1, ge=0, description="Cost model: the milliseconds that each disk read or write takes on top."
    )
    lockstep: bool = Field(False, description="Cost model: all ranks step together, at the pace of the slowest.")
    seed: int = Field(0, ge=0, description="The random seed for lengths and draft acceptance.")
    sweep: bool = Field(
        False, description="Show the trace's hit rate at a range of cache sizes, for both eviction policies."
    )
    plot: Path | None = Field(
        None, description="Draw memory use and the queue over time, or the sweep, into this image file."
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
            raise ValueError(
                f"--{name.replace('_', '-')} {'cannot be used with' if self.agents else 'needs'} --agents."
            )
        if self.max_turns and self.min_turns > self.max_turns:
            raise ValueError(f"--min-turns is {self.min_turns}, more than --max-turns. Lower it.")
        return self
