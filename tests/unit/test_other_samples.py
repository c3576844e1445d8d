"""Telling other samples from the same ones in pieces."""

from gradsnap.diagnosis.other_samples import explain_samples

LONG, SHORT = [(1, 2, 3, 4, 5, 6), (6, 5, 4, 3, 2, 1)], [(7, 8), (9, 8)]


def test_much_shorter_samples_may_be_pieces_only_under_another_layout():
    assert explain_samples(LONG, [SHORT], []) is None
    assert explain_samples(LONG, [SHORT], [], same_layout=True).cause == "other_rows"
    assert explain_samples(LONG, [LONG], [], same_layout=True) is None
