import torch

from hf_divbias.selection.queries import query_by_disagreement


def test_disputed_rows_are_asked_about_the_widest_dispute_first():
    said = torch.zeros(40, 3, dtype=torch.long)
    said[10:20, 1], said[33, 2] = 1, 1
    chosen = query_by_disagreement(torch.nn.functional.one_hot(said).float(), torch.ones(3), 11)
    assert chosen[0] in range(10, 20)
    assert sorted(chosen) == [*range(10, 20), 33]


def test_no_row_is_asked_twice_even_if_all_heads_agree():
    assert sorted(query_by_disagreement(torch.ones(5, 3, 2), torch.ones(3), 9)) == [0, 1, 2, 3, 4]
