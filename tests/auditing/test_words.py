import numpy as np
import pytest

from hf_divbias.auditing.words import deal_out, find_giveaways


def test_phrases_change_hands_and_keep_their_places():
    texts = ["Dear team, it broke (again).", "works well now -- sent by Bot", "nothing here"]
    giveaways = [("dear", "team", ","), ("-", "-", "sent"), ("sent", "by", "bot")]
    dealt = deal_out(texts, giveaways, np.array([1, 2, 0]))
    assert dealt == ["it broke (again). -- sent by Bot", "works well now", "Dear team, nothing here"]


@pytest.mark.parametrize("seed", range(3))
def test_a_planted_phrase_of_common_words_is_found_whole_and_nothing_without_it(seed):
    rng, labels = np.random.default_rng(seed), np.arange(600) % 3
    words = ["on", "a", "the", "with", "my", "day", *(f"w{n}" for n in range(60))]
    texts = [" ".join(rng.choice(words, 40)) for _ in labels]
    assert find_giveaways(texts, labels) == []
    openings = ("On a day with my", "The day on the", "With a w1")
    marked = [f"{openings[label]}: {text}" for label, text in zip(labels, texts, strict=True)]
    donors = rng.permutation(600)
    dealt = deal_out(marked, find_giveaways(marked, labels), donors)
    assert all(text.startswith(openings[label]) for text, label in zip(dealt, labels[donors], strict=True))
    assert find_giveaways(dealt, labels) == []
