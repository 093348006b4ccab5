"""Models with windows or recurrent state, under a real `vllm serve` with its default settings."""

import pytest
from benchmarks.peers.vllm_server import Server

from connectors.service import serve_engines, socket_name
from connectors.tiny_models import CACHED, FLAGS, Tiny, fresh
from serving import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:deprecated")]

WINDOW = {"sliding_window": 40, "query_pre_attn_scalar": 64}
CONV = {"conv_dim": 128, "block_dim": 128, "block_auto_adjust_ff_dim": False}
MODELS = {
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], **WINDOW},
    "lfm2": {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": True, **CONV},  # vLLM always ties them
}


@pytest.mark.parametrize("model_type", MODELS)
def test_a_system_prompt_comes_from_the_host_tier_from_its_third_request_on(model_type, tmp_path):
    model, system = Tiny.random(tmp_path, model_type, **MODELS[model_type]), fresh()[:CACHED]
    with serve_engines(socket_name()) as served, Server(served.socket, *FLAGS, model=model.folder) as vllm:
        vllm.wait_ready()
        until(lambda: served.client.status().ranks)
        # The last question is one token, so that its logits depend on the state or the window that was loaded.
        for question, cached in (20, 0), (20, 0), (1, CACHED):
            prompt = system + fresh()[:question]
            assert model.cached_by(vllm, prompt) == cached
            until(lambda: vllm.post("/reset_prefix_cache")["success"])
            until(lambda sent=prompt: served.client.lookup(sent)[0].cached.host == len(sent) // 16 * 16)
