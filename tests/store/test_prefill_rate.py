import math

from kvtide_service.connectors.prefill_rate import PrefillRate


def test_the_rate_is_that_of_steps_with_many_prompt_tokens_and_leaves_out_an_idle_time():
    rate, now_s = PrefillRate(), 0
    for tokens, took_s in (1000, 0.5), (3, 9), (1000, 3600), (2000, 1):
        rate.scheduled(tokens, now_s)
        now_s += took_s
    assert rate.token_s == math.inf
    assert rate.scheduled(0, now_s) == {"prefill_tokens": 2000, "prefill_ns": 10**9}
    assert rate.token_s == 0.0005
