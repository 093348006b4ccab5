from connectors.tiny_models import NEW_TOKENS, Tiny, fresh
from vllm_engine.rig import serve_vllm


def test_a_tiny_model_answers_as_transformers_does(tmp_path):
    model = Tiny.random(tmp_path, "llama")
    with serve_vllm(model.folder, "--device-tokens", 256, vllm_args=["--async-scheduling"]) as served:
        prompt = fresh()
        for _ in range(2):
            assert served.client.generate(prompt, NEW_TOKENS, ignore_eos=True).tokens == model.answer(prompt)
