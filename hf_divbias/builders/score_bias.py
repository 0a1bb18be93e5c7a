"""Score rows with k-fold models that see only a shortcut. Each fold's scores are cached on disk."""

import copy
import hashlib
import json
import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset
from torch import Tensor, nn
from transformers import set_seed

from hf_divbias.builders.base import BiasModel
from hf_divbias.builders.overlap_features import overlap_features
from hf_divbias.builders.rows import Rows, concatenate, count, generator
from hf_divbias.disk import cache_folder, cache_key, lock, staged
from hf_divbias.errors import UserError
from hf_divbias.models.checkpoints import load_classifier, load_processor, modality_of
from hf_divbias.processes import on_main, world_size

logger = logging.getLogger(__name__)

NGRAMS = "ngrams"
CACHE_VERSION = 1
PATIENCE = 5
TOLERANCE = 1.1
ROUNDS_PER_EPOCH = 5
MIN_MLP_UPDATES = 5_000

Fit = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Takes the positions of the rows to train on, to stop early on and to score, and returns the last ones' scores."""


def score_bias(model: BiasModel, splits: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return each split's probabilities, (rows, classes). Every process of a run must call this, and gets the same.

    A `train` row is scored by the one model that was not trained on it, and any other row by the mean of them all.
    """
    sizes = {name: len(splits[name]["label"]) for name in sorted(splits, key=lambda name: name != "train")}
    rows = concatenate([splits[name] for name in sizes])
    folds = _folds(rows["label"][: sizes["train"]], model)
    others = np.arange(sizes["train"], count(rows))
    identity = [CACHE_VERSION, _digest(rows), _files(model.name)]
    fit = _choose_fit(model, rows, cache_key(*identity, model.name))
    scores = np.zeros((count(rows), model.num_labels))
    for number, (kept, held) in enumerate(folds, 1):
        path = cache_folder("bias_scores") / f"{cache_key(*identity, sizes, asdict(model))}-{number}.npy"
        job = partial(fit, kept, held, np.concatenate([held, others]))
        found = _cached(path, job, f"Training biased model {number} of {model.folds}")
        scores[held] = found[: len(held)]
        scores[others] += found[len(held) :] / model.folds
    return dict(zip(sizes, np.split(scores, np.cumsum(list(sizes.values()))[:-1]), strict=True))


def _folds(labels: np.ndarray, model: BiasModel) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return for each fold the rows to train on and the rows held out."""
    order = generator(model.seed, "folds").permutation(len(labels))
    folds = [(np.setdiff1d(order, held), np.sort(held)) for held in np.array_split(order, model.folds)]
    if any(len(held) == 0 or len(set(labels[kept])) < model.num_labels for kept, held in folds):
        counts = np.bincount(labels, minlength=model.num_labels).tolist()
        raise UserError(f"{model.folds} folds need more training rows: the labels have {counts}.")
    return folds


def _choose_fit(model: BiasModel, rows: Rows, features_key: str) -> Fit:
    """Only fine-tuning is shared among the processes. The rest is done by the main one."""
    if model.bias == "hypothesis" and model.name != NGRAMS:
        return partial(_fine_tune, model, rows)
    if model.bias == "hypothesis":
        return lambda kept, _, wanted: on_main(partial(_fit_ngrams, rows, kept, wanted))

    @cache
    def features() -> Tensor:
        path = cache_folder("overlap_features") / f"{features_key}.npy"
        job = partial(on_main, lambda: overlap_features(rows, model.name, PartialState().device))
        with _undisturbed(model.seed):
            return torch.tensor(_cached(path, job, f"Computing overlap features with {model.name}"))

    return lambda *parts: on_main(partial(_fit_mlp, model, features(), torch.tensor(rows["label"]), *parts))


def _cached(path: Path, job: Callable[[], np.ndarray], message: str) -> np.ndarray:
    """Return the array at `path`, made by `job` if need be. No lock is held meanwhile, as `job` may be collective."""
    found = on_main(partial(_read, path))
    if found is not None:
        return found
    on_main(partial(logger.info, message))
    return on_main(partial(_write, path, job()))


def _read(path: Path) -> np.ndarray | None:
    try:
        return np.load(path, allow_pickle=False)
    except (FileNotFoundError, ValueError, EOFError):  # A damaged file is made again, like a missing one.
        return None


def _write(path: Path, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise UserError("The biased model gave scores that are not numbers. Lower bias_learning_rate.")
    with lock(path), staged(path) as draft, draft.open("wb") as file:
        np.save(file, values, allow_pickle=False)
    return values


def _digest(rows: Rows) -> dict[str, str]:
    return {name: hashlib.sha256(json.dumps(column.tolist()).encode()).hexdigest() for name, column in rows.items()}


def _files(name: str) -> list[tuple[str, int, int]]:
    """Describe a local model's files, so that training it further does not leave stale scores."""
    files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]


@contextmanager
def _undisturbed(seed: int) -> Iterator[None]:
    """Seed a block and then put the global generators back, so that a run is the same with or without the cache."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_available() else []):
            set_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _fit_ngrams(rows: Rows, kept: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Fit a logistic regression to the hypothesis's words and pairs of words."""
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    words = CountVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), binary=True, max_features=50_000)
    pipeline = make_pipeline(words, LogisticRegression(C=0.3, max_iter=1000))
    return pipeline.fit(rows["hypothesis"][kept], rows["label"][kept]).predict_proba(rows["hypothesis"][wanted])


def _fit_mlp(
    model: BiasModel, features: Tensor, labels: Tensor, kept: np.ndarray, held: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Train the study's small network with balanced class weights, keeping its latest tolerable weights."""
    loss = nn.CrossEntropyLoss(len(kept) / (model.num_labels * labels[kept].bincount()))
    with _undisturbed(model.seed):
        layers = [nn.Linear(features.shape[1], 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh()]
        network = nn.Sequential(*layers, nn.Linear(7, model.num_labels))
        optimizer = torch.optim.AdamW(network.parameters(), model.learning_rate or 1e-3, eps=1e-6)
        saved, best, bad_rounds = network, math.inf, 0
        for batches in _rounds(model, torch.tensor(kept)):
            for batch in batches:
                optimizer.zero_grad()
                loss(network(features[batch]), labels[batch]).backward()
                optimizer.step()
            with torch.no_grad():
                value = loss(network(features[held]), labels[held]).item()
            saved, bad_rounds = (copy.deepcopy(network), 0) if value < TOLERANCE * best else (saved, bad_rounds + 1)
            best = min(best, value)
            if bad_rounds == PATIENCE:
                break
    return saved(features[wanted]).softmax(1).detach().numpy()


def _rounds(model: BiasModel, rows: Tensor) -> Iterator[list[Tensor]]:
    """Yield the batches of each round. On a part of MultiNLI the study's 25 epochs are too few updates."""
    per_epoch = math.ceil(len(rows) / model.batch_size)
    per_round = math.ceil(per_epoch / ROUNDS_PER_EPOCH)
    for _ in range(model.epochs or max(25, math.ceil(MIN_MLP_UPDATES / per_epoch))):
        batches = list(rows[torch.randperm(len(rows))].split(model.batch_size))
        for start in range(0, per_epoch, per_round):
            yield batches[start : start + per_round]


def _fine_tune(model: BiasModel, rows: Rows, kept: np.ndarray, held: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Fine-tune a pretrained model on the hypotheses, in all the processes together."""
    from hf_divbias.training.irm import IRMConfig, IRMTrainer

    if modality_of(model.name) != "text":
        raise UserError(f"bias_model is {model.name!r}, but must be {NGRAMS} or a text model.")
    tokenizer = load_processor(model.name)
    tokens = tokenizer(rows["hypothesis"].tolist(), truncation=True)
    table = Dataset.from_dict({**tokens, "labels": rows["label"]})
    with TemporaryDirectory() as folder, _undisturbed(model.seed):
        arguments = IRMConfig(
            folder,
            penalty_weight=0,
            early_stopping="tolerant",
            early_stopping_patience=PATIENCE,
            num_train_epochs=model.epochs or 4,
            learning_rate=model.learning_rate or 5e-5,
            per_device_train_batch_size=math.ceil(model.batch_size / world_size()),
            per_device_eval_batch_size=math.ceil(model.batch_size / world_size()),
            lr_scheduler_type="constant",
            adam_epsilon=1e-6,
            weight_decay=0.01,
            decay_all_parameters=True,
            max_grad_norm=0,
            seed=model.seed,
            use_cpu=PartialState().device.type == "cpu",
            save_strategy="no",
            report_to="none",
        )
        trainer = IRMTrainer(
            model=load_classifier(model.name, [str(label) for label in range(model.num_labels)])[0],
            args=arguments,
            train_dataset=table.select(kept),
            eval_dataset=table.select(held),
            processing_class=tokenizer,
        )
        try:
            trainer.train()
            logits = trainer.predict(table.select(wanted)).predictions
        finally:
            AcceleratorState._reset_state()  # Else the run's own Trainer could not choose another precision.
    return torch.tensor(logits).float().softmax(1).numpy()
