import pytest

from layout.tiny_models import check


@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "gpt_neo",
        "falcon",
        "falcon:grouped",
        "llama:stray-window",
        "qwen2:undeclared-head-dim",
        "mistral",
        "gemma4_text",
        "llama4_text",
        "deepseek_v3",
        "glm_moe_dsa",
        "qwen3_next",
        "nemotron_h",
        "falcon_h1",
    ],
)
def test_the_layout_is_what_a_running_model_keeps_and_attends_to(name):
    check(name)
