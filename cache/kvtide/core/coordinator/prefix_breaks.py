"""Finding where a prompt parted from an earlier one that it nearly continues, and what that cost."""

from collections.abc import Mapping
from itertools import islice, pairwise
from typing import NamedTuple

from kvtide.core.coordinator.fingerprints import WINDOW, Fingerprints, common_length, fingerprints
from kvtide.core.coordinator.recent_prompts import LOOSE_END, Prompt, RecentPrompts, Sample
from kvtide.core.coordinator.request_state import PrefixBreak, RequestState
from kvtide.core.protocol.rank import Purge
from kvtide.core.protocol.request import Request

MAX_PROMPTS, MAX_TOKENS = 2048, 1 << 24  # that are remembered. Each tenant has its share, whatever the others do
MIN_PROMPTS = 8  # for a tenant, however small its share
MIN_NEW_TOKENS = 256  # fewer are not worth fingerprinting
MIN_GROWTH = 1 / 16  # of a conversation, before its new turns are fingerprinted
MIN_REPEATED_TOKENS = 128
MIN_RUN_TOKENS = 64
CANDIDATES = 3  # earlier prompts that a new one is compared with


class Repeat(NamedTuple):
    """A new prompt repeats much of an earlier one, after the token at which they part."""

    earlier: Prompt
    token: int
    exact: bool
    end: int  # where the hit would have ended without the change
    is_whole: bool  # it reaches the end of the earlier prompt


class PrefixBreaks:
    """Only the part of a prompt that is new is fingerprinted, so a request that hits costs next to nothing."""

    def __init__(self, shares: Mapping[str, float]) -> None:
        self.set_shares(shares)

    def set_shares(self, shares: Mapping[str, float]) -> None:
        """Divide the room among the tenants. The prompts so far are forgotten."""
        self._shares = shares
        self.prompts: dict[str, RecentPrompts] = {}  # of the tenants that have sent any

    def observe(self, entry: RequestState, known_tokens: int, block_size: int) -> PrefixBreak | None:
        """Record a prompt as it starts, and return its break. Its first `known_tokens` were cached or seen before."""
        request, recent = entry.request, self.prompts_of(entry.scope.tenant)
        if len(request.tokens) < MIN_NEW_TOKENS or not request.keys or entry.stale:
            return None
        prompt = recent.continued_by(request.keys) or Prompt(request.root, request.label, request.tokens, known_tokens)
        found = prompt.lease_break if prompt.length == len(request.tokens) else None
        end = len(request.keys) * block_size
        if end - prompt.sampled_tokens >= max(MIN_NEW_TOKENS, MIN_GROWTH * prompt.length):
            new = fingerprints(request.tokens, prompt.sampled_tokens, end, request.root)
            if repeat := _longest_repeat(recent, prompt, request, new, block_size):
                lost = _whole_blocks(repeat.token, min(repeat.end, len(request.tokens) - 1), block_size)
                found = PrefixBreak(repeat.token, repeat.exact, lost)
                if repeat.is_whole:  # this request takes its place as the conversation's latest
                    recent.remove(repeat.earlier)
            recent.sample(prompt, new, request.keys, block_size)
        prompt.lease_break = found if entry.lease_ttl_s else None
        recent.put(prompt, request, block_size)
        if found and (lost := range(max(known_tokens, found.lost.start), found.lost.stop)):
            return PrefixBreak(found.token if found.exact else max(found.token, lost.start), found.exact, lost)
        return None

    def purge(self, purge: Purge) -> None:
        for recent in self.prompts.values():
            recent.forget(purge.covers)

    def prompts_of(self, tenant: str) -> RecentPrompts:
        if tenant not in self.prompts:
            share = self._shares[tenant]
            self.prompts[tenant] = RecentPrompts(max(MIN_PROMPTS, int(MAX_PROMPTS * share)), int(MAX_TOKENS * share))
        return self.prompts[tenant]


def _longest_repeat(
    recent: RecentPrompts, continued: Prompt, request: Request, new: Fingerprints, block_size: int
) -> Repeat | None:
    """Compare a request with a few prompts. One that it leaves before the end of `continued` is not its own."""
    if not (sharing := recent.sharing(new.values)):
        return None
    candidates = list(islice((one for one in sharing if one is not continued and one.root == request.root), CANDIDATES))
    wanted = {fingerprint for earlier in candidates for fingerprint in earlier.fingerprints}
    positions = {value: new.positions.item(index) for index, value in enumerate(new.values) if value in wanted}
    repeats = (_repeat(earlier, request, positions, block_size) for earlier in candidates)
    own = (repeat for repeat in repeats if repeat and repeat.token >= continued.key_tokens)
    return max(own, key=lambda repeat: repeat.end, default=None)


def _repeat(earlier: Prompt, request: Request, positions: dict[int, int], block_size: int) -> Repeat | None:
    """Judge whether a request nearly continues a prompt. `positions` says where the request has each fingerprint.

    It does if it repeats half of what follows the break, not counting a part that it has dropped. Only neighbouring
    samples count, and there must be one long run, since short ones are part of any chat template.
    """
    token, exact = _parting(earlier, request, block_size)
    after = [sample for sample in earlier.samples if sample.position >= token]
    shared = {fingerprint for fingerprint, position in positions.items() if position >= token}
    pairs = [(a, b) for a, b in pairwise(after) if a.fingerprint in shared and b.fingerprint in shared]
    repeated = sum(b.position - a.position for a, b in pairs)
    if repeated < MIN_REPEATED_TOKENS:
        return None
    last = pairs[-1][1]
    dropped = last.position - positions[last.fingerprint]
    if 2 * repeated < after[-1].position - next(one.position for one in after if one.position >= token + dropped):
        return None
    furthest = max(positions[b.fingerprint] for _, b in pairs)
    if len(earlier.tokens) < earlier.length:
        more = earlier.length - last.position if last in after[-2:] else WINDOW
    elif any(_run(a, earlier, request, positions) >= MIN_RUN_TOKENS for a, _ in reversed(pairs)):
        more = _run(last, earlier, request, positions)
    else:
        return None
    is_whole = last.position + more >= earlier.length - LOOSE_END
    return Repeat(earlier, token, exact, min(last.position, furthest) + more, is_whole)


def _parting(earlier: Prompt, request: Request, block_size: int) -> tuple[int, bool]:
    """Return the first token that differs, and True. Beyond the tokens that are kept, return a bound and False."""
    token = common_length(earlier.tokens, request.tokens)
    if token < len(earlier.tokens) or token == earlier.length:
        return token, True
    for sample in earlier.samples:
        block = sample.position // block_size
        if request.keys[block : block + 1] == [sample.key]:
            token = max(token, (block + 1) * block_size)
    return token, False


def _run(sample: Sample, earlier: Prompt, request: Request, positions: dict[int, int]) -> int:
    """Return for how many tokens the two agree from a sample on."""
    return common_length(earlier.tokens[sample.position :], request.tokens[positions[sample.fingerprint] :])


def _whole_blocks(start: int, end: int, block_size: int) -> range:
    return range(start - start % block_size, end - end % block_size)
