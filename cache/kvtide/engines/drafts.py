"""Speculation by prompt look-up: guess that a sequence goes on as it did the last time it ended this way."""

import numpy as np

from kvtide.core.pages.arrays import Ints, Tokens, spans

SHORTEST_MATCH = 2  # one token matches by chance, and a wrong draft costs its compute
LONGEST_MATCH = 4
LOOK_BACK = 8192  # bounds the work of a step


def propose(history: Tokens, rows: Ints, lengths: Ints, room: Ints) -> tuple[Ints, Tokens]:
    """Drafts for the sequences `history[rows, :lengths]`: [n] how many, `room` or none, and the tokens end to end."""
    counts, periods = np.zeros_like(room), np.ones_like(room)
    asking = np.flatnonzero((room > 0) & (lengths > SHORTEST_MATCH))
    if len(asking):
        positions = lengths[asking, None] - 1 - np.arange(min(lengths[asking].max(), LOOK_BACK))
        recent = history[rows[asking, None], np.maximum(positions, 0)]  # [asking, distance], newest first
        # matched[:, d]: how many of the last tokens also stand d + 1 positions earlier
        matched = np.zeros((len(asking), recent.shape[1] - 1), np.int8)
        for back in range(min(LONGEST_MATCH, matched.shape[1])):
            same = (recent[:, back + 1 :] == recent[:, back, None]) & (positions[:, back + 1 :] >= 0)
            reached = matched[:, : same.shape[1]]
            reached += same & (reached == back)
        counts[asking] = room[asking] * (matched.max(1) >= SHORTEST_MATCH)
        periods[asking] = matched.argmax(1) + 1
    # A match close to the end is a loop: go round it again.
    offsets = spans(np.zeros_like(counts), counts) % periods.repeat(counts)
    return counts, history[rows.repeat(counts), (lengths - periods).repeat(counts) + offsets]


def accept(drafted: Ints, drafts: Tokens, picks: Tokens) -> Ints:
    """[n] how many of each sequence's `drafted + 1` picks stand: up to the first that differs from its draft."""
    firsts = (drafted + 1).cumsum() - drafted - 1
    last = np.ones(len(picks), np.bool_)
    checked = spans(firsts, drafted)
    last[checked] = picks[checked] != drafts
    ends = np.flatnonzero(last)
    counts: Ints = ends[ends.searchsorted(firsts)] - firsts + 1
    return counts
