"""kvtide's core with all of its adapter to vLLM, down to an executor that computes nothing."""

from concurrent.futures import Future
from time import thread_time_ns

from kvtide_side import decoding_rank
from side import SAMPLED_TOKEN
from vllm.v1.outputs import ModelRunnerOutput

from kvtide.engines.runner import Pipeline, Runner
from kvtide_service.vllm_engine.engine import VllmEngine
from kvtide_service.vllm_engine.internals import ModelRunner


class FreeExecutor:
    """Samples a token for every request, and adds up the time that it takes itself."""

    spent_ns = 0

    def execute_model(self, work, non_block):
        start = thread_time_ns()
        names = list(work.num_scheduled_tokens)[::-1]  # vLLM's runner has an order of its own
        tokens = [[SAMPLED_TOKEN] for _ in names]
        places = {name: at for at, name in enumerate(names)}
        output = ModelRunnerOutput(req_ids=names, req_id_to_index=places, sampled_token_ids=tokens)
        output.num_nans_in_logits = dict.fromkeys(names, 0)
        self._future = Future()
        self._future.set_result(output)
        self.spent_ns += thread_time_ns() - start

    def sample_tokens(self, grammar, non_block):
        return self._future


def hosted(block_size, sequences, tokens, overlap):
    rank, executor = decoding_rank(block_size, sequences, tokens, overlap).rank, FreeExecutor()
    engine = VllmEngine(ModelRunner(executor, v2=True).launch, sequences)
    runner = Runner(rank, lambda effect: None)
    pipeline = Pipeline(runner, engine.launch)

    def step():
        executor.spent_ns, start = 0, thread_time_ns()
        batch = runner.plan(0.0).batch
        if overlap:
            pipeline.advance(batch)
        else:
            runner.run(batch, engine.forward)
        runner.carry_out(rank.poll())
        spent_ns = thread_time_ns() - start - executor.spent_ns
        if len(batch.rows) != sequences or rank.counters["engine_errors"]:
            raise RuntimeError("the step did not decode every sequence")
        return spent_ns

    step()  # the first sends every prompt
    return step
