"""N-gram speculation: find a sequence's last tokens earlier in it, and draft the tokens that followed them there."""

import numpy as np

from kvtide.core.pages.arrays import Ints, Tokens, spans

SHORTEST_MATCH = 2  # one token matches by chance, and a wrong draft costs its compute
LONGEST_MATCH = 4
LOOK_BACK = 8192  # bounds the work of a step


def propose(history: Tokens, rows: Ints, lengths: Ints, room: Ints) -> tuple[Ints, Tokens]:
    """Draft tokens for the sequences `history[rows, :lengths]`.

    Returns how many each sequence gets, which is its `room` or 0, and all the drafts concatenated.
    """
    counts = np.zeros_like(room)
    periods = np.ones_like(room)
    eligible = np.flatnonzero((room > 0) & (lengths > SHORTEST_MATCH))
    if len(eligible):
        positions = lengths[eligible, None] - 1 - np.arange(min(lengths[eligible].max(), LOOK_BACK))
        recent = history[rows[eligible, None], np.maximum(positions, 0)]  # [eligible, distance], newest first
        # matched[:, d]: how many of the last tokens also stand d + 1 positions earlier
        matched = np.zeros((len(eligible), recent.shape[1] - 1), np.int8)
        for back in range(min(LONGEST_MATCH, matched.shape[1])):
            same = (recent[:, back + 1 :] == recent[:, back, None]) & (positions[:, back + 1 :] >= 0)
            reached = matched[:, : same.shape[1]]
            reached += same & (reached == back)
        counts[eligible] = np.where(matched.max(1) >= SHORTEST_MATCH, room[eligible], 0)
        periods[eligible] = matched.argmax(1) + 1
    # If fewer tokens follow the match than are wanted, repeat them.
    offsets = spans(np.zeros_like(counts), counts) % periods.repeat(counts)
    return counts, history[rows.repeat(counts), (lengths - periods).repeat(counts) + offsets]


def accept(drafted: Ints, drafts: Tokens, picks: Tokens) -> Ints:
    """Return how many of each sequence's `drafted + 1` picks to keep: up to the first that differs from its draft."""
    firsts = (drafted + 1).cumsum() - drafted - 1
    last = np.ones(len(picks), np.bool_)
    checked = spans(firsts, drafted)
    last[checked] = picks[checked] != drafts
    ends = np.flatnonzero(last)
    counts: Ints = ends[ends.searchsorted(firsts)] - firsts + 1
    return counts
