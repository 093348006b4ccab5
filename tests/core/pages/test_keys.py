import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvtide.core.pages.keys import chain, model_key, page_keys, private_key, root_key
from simulated import LAYOUT, tokens

GROUP = LAYOUT.groups[0]


def first_key(layout=LAYOUT, identity=b"weights", **scope):
    return chain(root_key(model_key(layout, identity), **scope), np.arange(64, dtype=np.uint32), layout.block_size)[0]


def test_everything_that_changes_the_bytes_changes_the_key():
    keys = [
        first_key(),
        first_key(identity=b"other weights, dtype or RoPE"),
        *(first_key(replace(LAYOUT, kv_dtype=name)) for name in ("bf16", "fp16", "fp8")),
        first_key(replace(LAYOUT, block_size=16)),
        first_key(replace(LAYOUT, groups=(replace(GROUP, kv_heads=2, head_dim=32),))),
        first_key(replace(LAYOUT, groups=(replace(GROUP, kind="window", window=9),))),
        first_key(salt="a"),
        first_key(adapter_digest=b"a"),
        first_key(adapter_digest=b"b"),
        first_key(media_digests=[b"a"]),
        first_key(media_digests=[b"x" * 31 + b"1"]),
        first_key(media_digests=[b"x" * 31 + b"2"]),
        first_key(media_digests=[b"a", b"bc"]),
        first_key(media_digests=[b"ab", b"c"]),
        *page_keys([first_key()], 1),
        private_key(root_key(model_key(LAYOUT, b"weights")), np.arange(8, dtype=np.uint32), 1, 0),
    ]
    assert len(set(keys)) == len(keys)


def test_a_key_covers_all_the_tokens_before_it_and_none_after():
    prompt = tokens(0, 35)
    changed = prompt.copy()
    changed[12] += 1
    same = [a == b for a, b in zip(*(chain(b"root", some, 8) for some in (prompt, changed)), strict=True)]
    assert same == [True, False, False, False]


def test_keys_are_the_same_in_every_process():
    script = "import test_keys; print(test_keys.first_key(salt='s').hex())"
    path = os.pathsep.join(map(str, Path(__file__).parents[:3]))
    for seed in ("1", "2"):
        ran = subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        assert ran.stdout.strip() == first_key(salt="s").hex(), ran.stderr
