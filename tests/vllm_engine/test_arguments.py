"""What --vllm-args passes to vLLM, and what is refused at start once vLLM has been asked."""

import dataclasses
from importlib.metadata import version

import pytest
from vllm.engine.arg_utils import EngineArgs

from connectors.tiny_models import Tiny
from kvtide.errors import InputError
from kvtide_service.vllm_engine.arguments import OWN_SETTINGS, PASSED, PASSED_IN_GROUP, parse_arguments
from kvtide_service.vllm_engine.load import VERSIONS, set_environment
from vllm_engine.rig import load_here


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Tiny.random(tmp_path_factory.mktemp("llama"), "llama").folder


def test_arguments_are_read_as_vllm_serve_reads_them(model):
    text = """--quantization fp8 -tp 1 --hf-overrides '{"a": 1}' --compilation_config.cudagraph_mode=NONE"""
    found = parse_arguments(text, {"model": str(model)})
    assert (found.quantization, found.hf_overrides) == ("fp8", {"a": 1})
    assert found.compilation_config.cudagraph_mode.name == "NONE"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("-tp 2", "--tensor-parallel-size, .* connector"),
        ("--enable-lora", "--enable-lora, .* connector"),
        ("""--speculative-config '{"method": "ngram"}'""", "--speculative-config, .* connector"),
        ("--scheduling-policy priority", "--scheduling-policy, which --engine vllm cannot apply"),
        ("--all2all-backend deepep_low_latency", "needs --expert-parallel"),
        ("--max-model-len 100", "Use --max-seq-len"),
        ("--no-enable-prefix-caching", "--no-prefix-reuse"),
        ("--kv-cache-dtype auto", "Use --kv-dtype"),  # vLLM's default, which kvtide would override
        ("--logprobs-mode raw_logits", "must be raw_logprobs or processed_logprobs"),
        ("--port 8000", "cannot read --vllm-args: unrecognized arguments: --port 8000"),
        ("--config absent.yaml", "cannot read --vllm-args: .*absent.yaml"),
    ],
)
def test_an_argument_that_cannot_apply_is_refused_with_what_to_do(text, advice):
    with pytest.raises(InputError, match=advice):
        parse_arguments(text, {})


@pytest.mark.skipif(version("vllm") != VERSIONS[-1], reason="some are new in the newest vLLM")
def test_every_listed_argument_is_one_of_vllms():
    assert {*PASSED, *PASSED_IN_GROUP, *OWN_SETTINGS} <= {field.name for field in dataclasses.fields(EngineArgs)}


@pytest.mark.parametrize(
    ("arguments", "settings", "cause"),
    [
        ((), {"max_seq_len": 4096}, r"vLLM cannot start: .*max_model_len \(4096\) is greater"),
        (("--hf-overrides", '{"num_hidden_layers": 1}', "--load-format", "dummy"), {}, "bytes apart"),
        (("--hf-overrides", '{"vocab_size": 64}'), {}, "vocabulary has 64 tokens"),
        (("--hf-overrides", '{"is_causal": false}'), {}, "connector"),
    ],
)
def test_a_model_that_vllm_sees_otherwise_is_refused(model, arguments, settings, cause):
    with pytest.raises(InputError, match=cause):
        load_here(model, *arguments, **settings)


def test_a_backend_that_needs_the_layers_outermost_is_refused_with_advice_that_holds(model, monkeypatch):
    set_environment("cpu")
    from vllm_on_cpu import KVCacheLayout, cpu_attn

    only = classmethod(lambda backend: (KVCacheLayout.LBHNC,))
    monkeypatch.setattr(cpu_attn.CPUAttentionBackend, "supported_kv_cache_layouts", only)
    with pytest.raises(InputError, match=r"valid layouts: .*LBHNC.* another --attention-backend"):
        load_here(model)
