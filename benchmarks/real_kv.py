"""A model's own KV for some prose, as the pages that the hosted engine would keep.

`python benchmarks/real_kv.py FILE` saves SmolLM2's in bf16, for a machine that cannot download it.
"""

import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 32


def real_kv(name: str, tokens: int) -> Tensor:
    """fp32 [blocks, layers, K and V, BLOCK_SIZE, kv_heads, head_dim]. The text comes with every Python."""
    ids = AutoTokenizer.from_pretrained(name)(" ".join(topics["types"].split()), verbose=False).input_ids
    with torch.inference_mode():
        model = AutoModel.from_pretrained(name, dtype=torch.float32)
        cache = model(torch.tensor([ids[:tokens]]), use_cache=True).past_key_values
    kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
    return kv.unflatten(3, (-1, BLOCK_SIZE)).permute(3, 0, 1, 4, 2, 5).contiguous()


if __name__ == "__main__":
    torch.save(real_kv(SMOLLM2, 1024).bfloat16(), sys.argv[1])
