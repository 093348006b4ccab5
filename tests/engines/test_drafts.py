import numpy as np

from kvtide.engines.drafts import accept, propose


def drafts_for(sequences, room):
    history = np.full((len(sequences), 20), 7, np.uint32)
    for row, tokens in enumerate(sequences):
        history[row, : len(tokens)] = tokens
    lengths = np.array([len(tokens) for tokens in sequences])
    counts, tokens = propose(history, np.arange(len(sequences)), lengths, np.array(room))
    return [part.tolist() for part in np.split(tokens, counts.cumsum()[:-1])]


def test_drafts_follow_the_longest_match_and_then_the_latest():
    longest = [1, 2, 3, 10, 11, 2, 3, 12, 1, 2, 3]
    latest = [2, 3, 10, 2, 3, 12, 13, 2, 3]
    assert drafts_for([longest, latest], [2, 2]) == [[10, 11], [12, 13]]


def test_drafts_go_round_a_loop():
    assert drafts_for([[4, 5, 4, 5], [7, 7, 7]], [5, 2]) == [[4, 5, 4, 5, 4], [7, 7]]


def test_there_are_no_drafts_without_a_match_or_room():
    assert drafts_for([[7], [7, 8, 7, 7], [1, 2, 3, 2], [4, 5] * 9], [3, 3, 3, 0]) == [[], [], [], []]


def test_picks_stand_up_to_the_first_that_differs_from_its_draft():
    drafts, picks = np.array([1, 2, 1, 2, 3, 1]), np.array([1, 2, 9, 5, 1, 9, 3, 4, 9, 9])
    assert accept(np.array([2, 0, 3, 1]), drafts, picks).tolist() == [3, 1, 2, 1]
