"""Which texts count as another language, and which rows are cut."""

import pytest
from datasets import Dataset

from hf_divbias.data.truncation import CutRows, cut_note
from hf_divbias.data.words import WORD
from hf_divbias.models.checkpoints import load_processor
from hf_divbias.run.backbones import DEFAULT_BACKBONES, default_backbone

OTHER = [
    "Das Paket ist leider kaputt angekommen",
    "Le colis n'est jamais arrivé",
    "quiero cancelar mi pedido",
    "barang saya belum sampai",
    "Het pakket is niet aangekomen",
    "Kargom hâlâ gelmedi",
    "Посылка не пришла",
    "iPhone 12 很好用",
    "พัสดุยังมาไม่ถึง",
    "मेरा पार्सल नहीं आया",
]
ENGLISH = [
    "@jose_de_la_cruz lol dat movie was 🔥🔥 #dieforit https://t.co/de/la",
    "matress delivry wen plz",
    "for el in os.listdir(d): del cache[el]",
    "TCK-20931 err 0x7fe3 sku DE-LA-77",
    "zorblax quimble fnord w17 tok4",
    "Flights from Los Angeles to Las Vegas",
    "The café was closed when José came",
    "I donâ€™t like it ðŸ˜‚",
    "𝐠𝐫𝐞𝐚𝐭 𝐟𝐢𝐥𝐦 ¯\\_(ツ)_/¯",
    "12345 !!!",
]


def backbone(**splits):
    return default_backbone("text", ["text"], {name: Dataset.from_dict({"text": own}) for name, own in splits.items()})


@pytest.mark.parametrize("text", OTHER + ENGLISH)
def test_other_languages_get_the_multilingual_default_and_noisy_english_does_not(text):
    assert backbone(train=[text] * 5) == DEFAULT_BACKBONES["multilingual text" if text in OTHER else "text"]


def test_a_tenth_of_any_split_but_the_test_decides():
    english, multilingual = DEFAULT_BACKBONES["text"], DEFAULT_BACKBONES["multilingual text"]
    assert backbone(train=ENGLISH * 5 + OTHER) == backbone(train=ENGLISH, target=OTHER) == multilingual
    assert backbone(train=ENGLISH * 20 + OTHER) == backbone(train=ENGLISH, test=OTHER) == english
    assert backbone(train=ENGLISH, selection=ENGLISH[:7] + OTHER[:1]) == english


def test_words_keep_their_vowel_signs():
    assert WORD.findall("मेरा पार्सल, พัสดุ: don't") == ["मेरा", "पार्सल", "พั", "ส", "ดุ", "don't"]  # Thai has no spaces.


def test_either_text_of_a_pair_decides(monkeypatch):
    monkeypatch.setitem(DEFAULT_BACKBONES, "multilingual pair", "pairs")
    for second, wanted in ((OTHER, "pairs"), (ENGLISH, DEFAULT_BACKBONES["pair"])):
        assert default_backbone("text", ["a", "b"], {"train": Dataset.from_dict({"a": ENGLISH, "b": second})}) == wanted


@pytest.mark.parametrize("columns", [["a"], ["a", "b"]])
def test_the_cut_rows_are_those_with_more_tokens_than_the_limit(models, columns):
    tokenizer = load_processor(models("bert"), 12)
    texts = [piece * count for piece in ("film ", "!", "x", "好") for count in (*range(1, 15), 200)]
    rows = Dataset.from_dict({"a": texts, "b": ["the plot"] * len(texts)})
    lengths = map(len, tokenizer(*(rows[name][:] for name in columns))["input_ids"])
    assert CutRows.of(tokenizer, rows, columns).indices.tolist() == [n for n, size in enumerate(lengths) if size > 12]


def test_the_count_of_a_large_file_is_an_estimate(models):
    rows = Dataset.from_dict({"text": ["film " * 70, "secretword " * 9, "film"] * 3000})
    note = cut_note(load_processor(models("bert")), {"big.csv": rows}, ["text"])
    assert abs(int(note.split("about ")[1].split()[0].replace(",", "")) - 3000) < 100 and "9,000 rows of big" in note


def test_one_cut_row_in_a_large_file_is_found(models):
    rows = Dataset.from_dict({"text": ["secretword " * 9] * 5000 + ["film " * 70]})
    assert CutRows.of(load_processor(models("bert")), rows, ["text"], most=16).count == 1
