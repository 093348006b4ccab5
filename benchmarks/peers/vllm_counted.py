"""Running requests through vLLM under its own scheduler, and counting what its worker is given."""

import time
from typing import NamedTuple


class Outcome(NamedTuple):
    steps: int
    recomputed_tokens: int
    suspensions: int
    seconds: float
    answers: list[list[int]]


class Counting:
    """A worker extension, so that it counts in whichever process vLLM puts the worker."""

    def start_counting(self):
        execute = self.execute_model
        counts = self.counted = {"steps": 0, "tokens": 0, "preemptions": 0}

        def count_and_execute(work):
            if work.total_num_scheduled_tokens:  # a step that only waits for copies is not held against vLLM
                counts["steps"] += 1
                counts["tokens"] += work.total_num_scheduled_tokens
            counts["preemptions"] += len(work.preempted_req_ids or ())
            return execute(work)

        self.execute_model = count_and_execute

    def read_counts(self):
        return self.counted


class Tracing:
    """A worker extension that notes which tokens of which requests each step runs."""

    def take_trace(self):
        """Returns the steps since the last call, each as a request's id, first position and tokens for each request."""
        if not hasattr(self, "traced"):
            self.traced, execute = [], self.execute_model
            self.execute_model = lambda work: self.trace(work) or execute(work)
        steps, self.traced = self.traced, []
        return steps

    def trace(self, work):
        old = work.scheduled_cached_reqs
        starts = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        starts |= {new.req_id: new.num_computed_tokens for new in work.scheduled_new_reqs}
        if work.total_num_scheduled_tokens:
            self.traced.append([(name, starts[name], tokens) for name, tokens in work.num_scheduled_tokens.items()])


def run_vllm(flags, pool_blocks, warm_up, workload):
    """`flags` are those of `vllm serve`. There is no HTTP server and no text, and only whole answers are read."""
    from vllm import EngineArgs, LLMEngine
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = [*flags, "--worker-extension-cls", f"{__name__}.Counting", "--skip-tokenizer-init", "--disable-log-stats"]
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(arguments))
    try:
        if (blocks := engine.vllm_config.cache_config.num_gpu_blocks - 1) != pool_blocks:
            raise RuntimeError(f"vLLM has {blocks} blocks and kvtide {pool_blocks}, so they cannot be compared")
        _generate(engine, *warm_up)
        engine.collective_rpc("start_counting")
        start_s = time.perf_counter()
        answers = _generate(engine, *workload)
        seconds = time.perf_counter() - start_s
        (counts,) = engine.collective_rpc("read_counts")
    finally:
        engine.engine_core.shutdown()
    needed = sum(map(len, workload.prompts + answers)) - len(answers)  # an answer's last token is never run
    return Outcome(counts["steps"], counts["tokens"] - needed, counts["preemptions"], seconds, answers)


def _generate(engine, prompts, new_tokens, clients):
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    params = SamplingParams(
        max_tokens=new_tokens, temperature=0, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY
    )
    answers, sent = {}, 0
    while len(answers) < len(prompts):
        while sent < min(len(prompts), len(answers) + clients):
            engine.add_request(str(sent), {"prompt_token_ids": prompts[sent]}, params)
            sent += 1
        answers |= {int(output.request_id): list(output.outputs[0].token_ids) for output in engine.step()}
    return [answers[at] for at in range(len(prompts))]
