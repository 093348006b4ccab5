"""A broken prefix, as clients and the operator see it."""

import json
import re

from kvtide_service import PrefixBreak
from kvtide_service.commands.generate import generate
from serving import VOCAB, prompt, save_tokenizer, until


def break_of(result):
    """Its hit ends at token 37, or with the block before if the rest of the earlier prompt has left the device."""
    return PrefixBreak(token=37, lost_tokens=640 - result.cached.total, exact=True)


def stamped(tokens, time):
    return [*tokens[:37], time, *tokens[37:]]


def test_the_result_the_metrics_and_the_log_say_where_a_prefix_broke(secured, client_of):
    def readings():
        histogram = [secured.metric(f"prefix_break_position_tokens_{part}") for part in ("count", "sum")]
        return [*histogram, secured.metric("missed_tokens_total", reason="prefix_break")]

    ann, tokens, before = client_of("ann"), prompt(1710, 639), readings()
    assert ann.generate(stamped(tokens, 1), 1).prefix_break is None
    assert client_of("bob").generate(stamped(tokens, 2), 1).prefix_break is None
    assert ann.generate(stamped(tokens, 3), 1, salt="other").prefix_break is None
    late = ann.generate([*stamped(tokens, 4), 5], 1, request_id="late")
    lost = break_of(late).lost_tokens
    assert late.prefix_break == break_of(late) and lost > 600
    until(lambda: [now - then for now, then in zip(readings(), before, strict=True)] == [1, 37, lost])
    assert secured.client.status().cache.missed_tokens["prefix_break"] >= lost
    line = until(lambda: [line for line in secured.log.splitlines() if "prefix broke" in line and "late" in line])[0]
    assert json.loads(line).items() >= {"tenant": "ann", "parted_at": 37, "lost_tokens": lost}.items()


def test_a_lease_has_the_break_and_its_request_is_counted_once(secured, client_of):
    ann, tokens = client_of("ann"), prompt(1711, 639)
    ann.generate(stamped(tokens, 1), 1)
    before = secured.client.status().cache.missed_tokens["prefix_break"]
    lease = ann.admit(second := [*stamped(tokens, 2), 5], 1)
    assert lease.prefix_break == ann.renew(lease).prefix_break == break_of(lease)
    result = ann.generate(second, 1, lease=lease)
    assert result.prefix_break == break_of(result)
    assert secured.client.status().cache.missed_tokens["prefix_break"] - before == result.prefix_break.lost_tokens


def test_the_command_says_where_a_prefix_broke(secured, tmp_path, capsys):
    from tokenizers import Tokenizer, pre_tokenizers

    folder = save_tokenizer(tmp_path / "words", [f"w{token}" for token in range(VOCAB)])
    words = Tokenizer.from_file(file := str(folder / "tokenizer.json"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(file)
    for time in 1, 2:
        text = " ".join(f"w{token}" for token in stamped(prompt(1712, 640), time))
        options = {"session": "task", "ends_session": time == 2, "tokenizer_name": str(folder)}
        generate(secured.client, text, max_new_tokens=1, **options)
    ((cached, lost),) = re.findall(
        r"(\d+) of the .*\n.* one at token 37, which cost (\d+) cached", capsys.readouterr().err
    )
    assert int(cached) + int(lost) == 640
