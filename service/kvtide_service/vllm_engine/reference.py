"""vLLM under its own scheduler, for the demo to compare kvtide's tokens with."""

from collections.abc import Callable

import torch

from kvtide_service.settings.config import Settings
from kvtide_service.settings.sizing import resolve_model
from kvtide_service.vllm_engine.load import EXTRA_BLOCKS, set_environment


def plain_vllm(settings: Settings, new_tokens: int) -> Callable[[list[int]], list[int]]:
    """Start vLLM in this process with a rank's arguments. Returns a function that answers a prompt greedily."""
    set_environment("cuda" if torch.cuda.is_available() else "cpu")
    from vllm import LLM, SamplingParams

    from kvtide_service.vllm_engine.arguments import own_arguments, parse_arguments

    model = resolve_model(settings)
    cache_bytes = model.layout.bytes_for(model.layout.max_seq_len) + EXTRA_BLOCKS * model.layout.block_bytes
    arguments = own_arguments(settings, model, cache_bytes) | {"skip_tokenizer_init": False}  # for its stop token
    llm = LLM.from_engine_args(parse_arguments(settings.vllm_args, arguments))
    params = SamplingParams(temperature=0, max_tokens=new_tokens)

    def answer(prompt: list[int]) -> list[int]:
        (request,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
        return list(request.outputs[0].token_ids)

    return answer
