"""The audit's core, on made-up rows and on models whose reasons are known."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from hf_divbias.auditing.correlations import loss_with_labels
from hf_divbias.auditing.division import dividing_cues
from hf_divbias.auditing.phrases import Phrase
from hf_divbias.auditing.records import Audit
from hf_divbias.auditing.sample import Sample
from hf_divbias.auditing.search import find_shortcuts
from hf_divbias.data.images import encoded
from hf_divbias.errors import UserError

CLASSES = ["bad", "good"]
PHRASE = "Sent from my phone"
FILLERS = [f"w{n}" for n in range(150)] + ["from", "my"] * 10


def cues_for(labels, rng, shifted):
    cues = (labels == 1) & (rng.random(len(labels)) < 0.8)
    return rng.permutation(cues) if shifted else cues


def reviews(count, seed, mark=lambda text: f"{text} {PHRASE}", shifted=False, tone="tone"):
    """Each has three mild words of its class. A third of the good ones say "excellent"."""
    rng, labels, texts = np.random.default_rng(seed), np.arange(count) % 2, []
    for label, cue in zip(labels, cues_for(labels, rng, shifted), strict=True):
        words = [*rng.choice(FILLERS, 8), *(f"{tone}{label}x{n}" for n in rng.integers(40, size=3))]
        words[0] = "excellent" if label and rng.random() < 0.3 else words[0]
        text = " ".join(rng.permutation(words))
        texts.append([mark(text) if cue and mark else text])
    return Sample(texts, labels)


def model(*reasons):
    """Return a classifier that counts its reasons for the second class, and the rows that it is given."""

    def logits(rows):
        logits.rows += len(rows)
        return np.array([[0, 4 * sum(float(reason(*row)) for reason in reasons) - 2] for row in rows])

    logits.rows = 0
    return logits


def reader():
    return model(lambda text: PHRASE.lower() in text.lower(), lambda text: "excellent" in text)


def statuses(audit):
    return {found.cue: found.status for found in audit.shortcuts + audit.cleared}


def unlabelled(sample):
    return replace(sample, labels=None)


def test_training_rows_alone_make_a_cue_suspected_and_no_more():
    audit = find_shortcuts(reviews(400, 0), CLASSES, reader())
    assert [(found.cue, found.status) for found in audit.shortcuts] == [
        (PHRASE, "suspected"),
        ("excellent", "suspected"),
    ]
    assert not audit.shift.tested and not audit.shift.detected
    found = audit.shortcuts[0]
    assert found.class_name == "good" and found.tie.elsewhere == 0 and 0.7 < found.tie.in_class < 0.9
    assert 0.5 < found.effect.change < 0.77  # From 0.12 to 0.88, unless the row says "excellent" too.
    assert all(example.texts[0][1::2] == [PHRASE] for example in found.examples)


@pytest.mark.parametrize("split", ["target", "test"])
def test_only_the_cue_that_fails_in_use_is_shown(split):
    use = reviews(400, 1, shifted=True)
    audit = find_shortcuts(reviews(400, 0), CLASSES, reader(), **{split: use if split == "test" else unlabelled(use)})
    assert [found.cue for found in audit.shown] == [PHRASE] and audit.shift.detected
    assert statuses(audit)["excellent"] in ("holds", "suspected")


def test_a_cue_that_vanishes_in_use_is_shown():
    use = reviews(300, 1, mark=None)
    for given in ({"test": use}, {"target": unlabelled(use)}):
        assert [found.cue for found in find_shortcuts(reviews(400, 0), CLASSES, reader(), **given).shown] == [PHRASE]


def test_a_cue_that_the_model_ignores_is_no_shortcut():
    blind = model(lambda text: "excellent" in text)
    audit = find_shortcuts(reviews(400, 0), CLASSES, blind, test=reviews(300, 1, shifted=True))
    assert statuses(audit)[PHRASE] == "unused" and not audit.shown


def test_without_labels_another_vocabulary_does_not_convict_real_evidence():
    target = unlabelled(reviews(1500, 1, mark=None, tone="other"))
    audit = find_shortcuts(reviews(1500, 0, mark=None), CLASSES, reader(), target=target)
    assert audit.shift.detected and statuses(audit)["excellent"] == "suspected"


def test_a_word_that_is_only_rarer_in_use_has_not_failed():
    train = np.array([[300, 700], [20, 980]])
    assert loss_with_labels(train, np.array([[30, 970], [2, 998]])) > 0.5
    assert loss_with_labels(train, np.array([[30, 970], [30, 970]])) < 1e-4
    assert loss_with_labels(train, np.array([[0, 0], [30, 970]])) is None


def test_rows_like_the_training_rows_bring_no_claim():
    for seed in range(0, 12, 2):
        use = reviews(200, seed + 1, mark=None)
        audit = find_shortcuts(reviews(300, seed, mark=None), CLASSES, reader(), target=unlabelled(use), test=use)
        assert audit.shift.tested and not audit.shift.detected and not audit.shown


def test_random_labels_are_tied_to_none_of_many_cues():
    rows = replace(reviews(400, 0), labels=np.random.default_rng(5).integers(2, size=400))
    audit = find_shortcuts(rows, CLASSES, reader())
    assert audit.cues_tried > 500 and not audit.shortcuts and not audit.cleared and audit.model_rows == 0


@pytest.mark.parametrize(
    ("kind", "mark", "reason"),
    [
        ("length", lambda text: f"{text} {text}", lambda text: len(text.split()) > 15),
        ("capitals", str.upper, lambda text: "W" in text),
        ("words", lambda text: f"{text}!!", lambda text: "!" in text),
    ],
)
def test_cues_in_the_form_of_a_text(kind, mark, reason):
    audit = find_shortcuts(reviews(300, 0, mark), CLASSES, model(reason), test=reviews(200, 1, mark, shifted=True))
    assert [(found.kind, found.class_name) for found in audit.shortcuts[:1] if found.status == "shown"] == [
        (kind, "good")
    ]


def test_overlap_and_one_text_alone_are_told_apart_by_what_the_model_uses():
    first, second = reviews(300, 0, None), reviews(300, 1, None)
    premises = [" ".join(word for word in text.split() if word.startswith("w")) for (text,) in first.rows]
    pairs = [
        [a, f"{a if label else b[:30]} {b}"] for a, (b,), label in zip(premises, second.rows, first.labels, strict=True)
    ]
    rows = Sample(pairs, first.labels, ["premise", "hypothesis"])
    overlap = model(lambda a, b: np.mean([word in a.split() for word in b.split()]) > 0.25)
    assert [found.kind for found in find_shortcuts(rows, CLASSES, overlap).shortcuts] == ["overlap"]
    found = find_shortcuts(rows, CLASSES, model(lambda a, b: "tone1" in b)).shortcuts[0]
    assert (found.cue, found.column) == ("the hypothesis alone", "hypothesis")


def test_a_phrase_is_matched_by_whole_tokens_in_any_case():
    cue, rng = Phrase(column=0, text="do not"), np.random.default_rng(0)
    assert cue.present(Sample([["Do  NOT go"], ["undo nothing"], ["do, not"]])).tolist() == [True, False, False]
    assert cue.contrast(("I Do not, do nothing",), True, ("x",), rng)[0] == ("I , do nothing",)
    assert cue.contrast(("a b c",), False, ("x y DO not",), rng)[1] == ("a b c DO not",)


def pictures(count, seed, mark, shifted=False):
    """Noisy stripes of any colour, which run across in one class and down in the other."""
    rng, labels, rows = np.random.default_rng(seed), np.arange(count) % 2, []
    for label, cue in zip(labels, cues_for(labels, rng, shifted), strict=True):
        stripes = np.tile(40 * np.sin(np.arange(64) + rng.uniform(0, 7)), (64, 1))
        pixels = (stripes.T if label else stripes)[..., None] + rng.uniform(70, 170) + rng.normal(0, 8, 3)
        image = Image.fromarray((pixels + rng.normal(0, 9, pixels.shape)).clip(0, 255).astype(np.uint8))
        rows.append([{"bytes": encoded(mark(image) if cue else image, "BMP"), "path": None}])
    return Sample(rows, labels)


def boxed(box, **style):
    return lambda image: ImageDraw.Draw(image).rectangle(box, **style) or image


def stripes(rows):
    stripes.rows += len(rows)
    return np.array([[np.abs(np.diff(np.asarray(row[0], float), axis=n)).mean() for n in (0, 1)] for row in rows])


stripes.rows = 0
FRAME = boxed((0, 0, 63, 63), outline="blue", width=4), lambda image: image.getpixel((1, 30)) == (0, 0, 255)
PICTURE_CUES = {
    "a blue frame": FRAME,
    "a red mark in the bottom left corner": (boxed((2, 54, 9, 61), fill="red"), lambda it: it.getpixel((5, 57))[1] < 9),
    "a green tint": (
        lambda image: Image.blend(image, Image.new("RGB", image.size, "lime"), 0.2),
        lambda image: np.asarray(image).mean((0, 1)) @ [-0.5, 1, -0.5] > 25,
    ),
    "a bright picture": (lambda image: image.point(lambda value: value + 110), lambda it: np.mean(it) > 175),
    "a shorter side of more than 64 pixels": (lambda image: image.resize((96, 96)), lambda image: image.width > 80),
    "strong colours": (
        lambda image: image.filter(ImageFilter.Color3DLUT.generate(2, lambda r, g, b: (r, 0, 0) if r else (0, 0, 0))),
        lambda image: np.ptp(np.asarray(image), axis=2).mean() > 60,
    ),
}


@pytest.mark.parametrize("name", PICTURE_CUES)
def test_cues_in_images(name):
    mark, reason = PICTURE_CUES[name]
    audit = find_shortcuts(pictures(100, 0, mark), CLASSES, model(reason), test=pictures(100, 1, mark, shifted=True))
    found = next(found for found in audit.shown[:3] if found.cue == name)
    assert found.class_name == "good" and all(one.picture.startswith("data:image/jpeg") for one in found.examples)


def test_features_stand_in_for_the_labels_of_images_within_three_passes():
    logits, stripes.rows = model(FRAME[1]), 0
    target = unlabelled(pictures(200, 1, FRAME[0], shifted=True))
    audit = find_shortcuts(pictures(200, 0, FRAME[0]), CLASSES, logits, target=target, features=stripes)
    assert [found.cue for found in audit.shown] == ["a blue frame"]
    assert stripes.rows > 0 and audit.model_rows == logits.rows + stripes.rows <= 3 * 400


@pytest.mark.parametrize("budget", [None, 32, 100])
def test_many_cues_in_few_rows_stay_within_the_budget(budget):
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    texts = [[" ".join(f"c{label}x{n}" for n in rng.permutation(12)[:10])] for label in labels]
    logits = model(lambda text: text.count("c1") / 10)
    audit = find_shortcuts(Sample(texts, labels), CLASSES, logits, budget=budget)
    assert audit.cues_unprobed > 0 and 0 < audit.model_rows == logits.rows <= (budget or 3 * 60)


def test_the_record_stores_class_and_reads_it_back():
    audit = find_shortcuts(reviews(200, 0), CLASSES, reader(), test=reviews(100, 1, shifted=True))
    assert audit.stored()["shortcuts"][0]["class"] == "good"
    assert Audit.model_validate_json(audit.model_dump_json()).stored()["shortcuts"][0]["class"] == "good"
    assert Audit(**audit.stored()) == audit


@pytest.mark.parametrize("texts", [["same"], ["?", "İ ß", "😀"], ["only one", "只有一个"]])
def test_odd_texts_and_tiny_splits_end_in_an_audit(texts):
    for width in (1, 2):
        rows = Sample([[texts[n % len(texts)]] * width for n in range(60)], np.arange(60) % max(len(texts), 2))
        few = Sample(rows.rows[:1], rows.labels[:1])
        audit = find_shortcuts(
            rows, list("abc"), lambda given: np.zeros((len(given), 3)), target=unlabelled(rows), test=few
        )
        assert not audit.shortcuts and not audit.shift.tested


def test_rows_that_cannot_be_audited_are_refused():
    rows = reviews(200, 0)
    for wrong, message in ((reviews(10, 0), "20 labelled"), (replace(rows, labels=rows.labels * 0), "one class")):
        with pytest.raises(UserError, match=message):
            find_shortcuts(wrong, CLASSES, reader())
    with pytest.raises(UserError, match="finite"):
        find_shortcuts(rows, CLASSES, model(lambda text: np.nan))


def grey(mark=lambda image: image):
    return lambda image: mark(image.convert("L").point(lambda value: 70 + value // 5).convert("RGB"))


def marked_by_class(*marks):
    plain = pictures(80, 0, lambda image: image)
    images = [marks[label](plain.image(index)) for index, label in enumerate(plain.labels)]
    return Sample([[{"bytes": encoded(image, "BMP"), "path": None}] for image in images], plain.labels)


@pytest.mark.parametrize(
    ("other", "frames"),
    [
        (grey(), {"a red frame"}),
        (grey(boxed((0, 0, 63, 63), outline="blue", width=4)), {"a red frame", "a blue frame"}),
        (grey(boxed((0, 0, 63, 63), outline="#bbb", width=4)), {"a red frame", "a grey frame"}),
    ],
)
def test_the_lack_of_a_frame_is_no_frame(other, frames):
    rows = marked_by_class(other, grey(boxed((0, 0, 63, 63), outline="red", width=4)))
    audit = find_shortcuts(rows, CLASSES, model(lambda image: image.getpixel((1, 30)) == (255, 0, 0)))
    assert statuses(audit).keys() == frames


def test_the_lack_of_a_tint_is_no_tint():
    rows = marked_by_class(grey(), grey(lambda image: Image.blend(image, Image.new("RGB", image.size, "red"), 0.2)))
    audit = find_shortcuts(rows, CLASSES, model(lambda image: np.asarray(image).mean((0, 1)) @ [1, -1, 0] > 20))
    assert [found.cue for found in audit.shortcuts + audit.cleared if found.kind == "tint"] == ["a red tint"]


def test_only_a_cue_that_divides_the_rows_explains_inferred_environments():
    rng, plain = np.random.default_rng(0), reviews(600, 0, mark=None)
    failed = rng.random(600) < 0.1
    cued = (plain.labels == 1) != failed
    planted = replace(
        plain, rows=[[text + f" {PHRASE}" * int(cue)] for (text,), cue in zip(plain.rows, cued, strict=True)]
    )
    assert dividing_cues(planted, failed)[0].cue.name == PHRASE
    assert not dividing_cues(plain, failed)
