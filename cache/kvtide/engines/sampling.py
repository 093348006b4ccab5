"""Picking tokens from logits, with no generator state.

The Gumbel-max trick: add noise to the scores and take the largest. The noise is a hash of the seed, the position and
the token, so any rank draws the same. Rounding in the logits changes the pick only if the best two nearly tie, whereas
walking a cumulative sum would be thrown by an error anywhere before the pick.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvtide.core.batch import LOGPROB, Logprobs, Sampling, pack_logprobs
from kvtide.core.pages.arrays import Ints, Tokens
from kvtide.errors import NotFiniteError

SCORES_AT_ONCE = 1 << 22


def sample(logits: Tensor, settings: Sequence[Sampling], positions: Ints) -> Tokens:
    """Return one token for each row of logits [n, vocab]. `positions` are those of the tokens being picked.

    Raises NotFiniteError if a row has a NaN or no finite best score. Otherwise -inf only rules a token out.
    """
    best, tokens = logits.max(-1)
    drawn = [row for row, setting in enumerate(settings) if setting.temperature > 0]
    size = max(1, SCORES_AT_ONCE // logits.shape[1])
    for start in range(0, len(drawn), size):
        rows = drawn[start : start + size]
        tokens[rows] = _draw(logits[rows].float(), [settings[row] for row in rows], positions[rows])
    picks = tokens.where(best.isfinite(), -1).cpu().numpy()
    if (picks < 0).any():
        raise NotFiniteError("the model's logits are not finite (NaN or inf). If --dtype is fp16, use bf16 or fp32.")
    return picks.astype(np.uint32)


def logprobs_of(logits: Tensor, settings: Sequence[Sampling], tokens: Tokens) -> Logprobs:
    """Return the logprobs of the tokens that were picked from logits [n, vocab], for the rows that ask.

    They are the model's own, before temperature, top-k and top-p, as in vLLM's default mode, `raw_logprobs`.
    """
    wanted = [row for row, setting in enumerate(settings) if setting.logprobs is not None]
    top = max((setting.logprobs or 0 for setting in settings), default=0)
    logprobs = np.zeros((len(tokens), 1 + top), LOGPROB)
    size = max(1, SCORES_AT_ONCE // logits.shape[1])
    for start in range(0, len(wanted), size):
        rows = wanted[start : start + size]
        scores = logits[rows].log_softmax(-1, dtype=torch.float32)
        picked = torch.from_numpy(tokens[rows, None].astype(np.int64)).to(logits.device)
        ids = torch.cat([picked, scores.topk(top).indices], dim=1)
        logprobs[rows] = pack_logprobs(ids.cpu().numpy(), scores.gather(1, ids).cpu().numpy())
    return logprobs


def _draw(logits: Tensor, settings: Sequence[Sampling], positions: Ints) -> Tensor:
    vocab = logits.shape[1]
    temperatures = logits.new_tensor([min(max(s.temperature, 1e-30), 1e30) for s in settings])
    # With the best score at 0, a tiny temperature sends the others to -inf and none to NaN.
    scores = (logits - logits.amax(-1, keepdim=True)) / temperatures[:, None]
    top_ks = [s.top_k if 0 < s.top_k < vocab else 0 for s in settings]
    if any(top_ks):
        counts = torch.tensor(top_ks, device=logits.device)[:, None]
        least = logits.topk(max(top_ks)).values.gather(1, (counts - 1).clamp(min=0))
        scores.masked_fill_((logits < least) & (counts > 0), -torch.inf)
    noisy = scores + _gumbel([s.seed for s in settings], positions, vocab, logits.device)
    if all(s.top_p >= 1 for s in settings):
        return noisy.argmax(-1)
    return _best_in_nucleus(noisy, scores, logits.new_tensor([s.top_p if s.top_p < 1 else 2 for s in settings]))


def _best_in_nucleus(noisy: Tensor, scores: Tensor, top_p: Tensor) -> Tensor:
    """Apply top-p without a sort: if the winner is outside the nucleus, mask it and every token that is no likelier.

    Each round halves the mass that is left outside, on average, so a few rounds are enough.
    """
    chances = scores.softmax(-1)
    while True:
        winners = noisy.argmax(-1, keepdim=True)
        likelier = scores > scores.gather(1, winners)
        ahead = (chances * likelier).sum(-1, dtype=torch.float64)
        outside = (ahead >= top_p) & (ahead > 0)
        if not outside.any():
            return winners[:, 0]
        noisy.masked_fill_(outside[:, None] & ~likelier, -torch.inf)


def _gumbel(seeds: Sequence[int], positions: Ints, vocab: int, device: torch.device) -> Tensor:
    """Return standard Gumbel noise [n, vocab]."""
    keys = torch.from_numpy(np.array([seed % 2**64 for seed in seeds], np.uint64).view(np.int64))
    keys = _hash(_hash(keys, torch.zeros_like(keys)), torch.from_numpy(positions)).to(device)
    bits = _hash(keys[:, None], torch.arange(vocab, device=device))
    # Winners come from draws near 0, where fp32 is fine-grained; log1p keeps that precision.
    uniform = bits.bitwise_and_(2**62 - 1).float().mul_(2.0**-62).clamp_(2.0**-62, 1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _hash(key: Tensor, counter: Tensor) -> Tensor:
    """SplitMix64 on int64 tensors. Products wrap, and the masks make the shifts unsigned."""
    bits = key + (counter + 1) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1):
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(factor)
    return bits
