"""A head that ignores give-away phrases."""

import numpy as np

from hf_divbias.auditing.words import deal_out, find_giveaways
from hf_divbias.data.rows import sample_indices
from hf_divbias.heads.control import fit_logistic
from hf_divbias.heads.kind import Candidate, FitData
from hf_divbias.heads.pool import HeadKind, Pool

_ROWS, _STRENGTH = 4000, 0.3


class Words(HeadKind):
    """If raw texts hold give-away phrases, some are encoded again with those dealt out at random."""

    description = "fitted on training texts whose give-away words and phrases ({phrases:,}) were dealt out at random"
    prior, switch = 2.0, "word_head"

    def fit(self, pool: Pool, data: FitData) -> dict[str, Candidate]:
        if data.texts is None or data.encode is None:
            return {}
        rng = np.random.default_rng(0)  # One seed, so that runs share the features.
        indices = rng.permutation(sample_indices(len(data.train.labels), _ROWS))
        texts, labels, donors = data.texts(indices), data.train.labels[indices], rng.permutation(len(indices))
        giveaways = {column: find_giveaways(texts[column], labels) for column in texts}
        if not any(giveaways.values()):
            return {}
        features = data.encode(
            {c: deal_out(texts[c], own, donors) if own else texts[c] for c, own in giveaways.items()}
        )
        head = fit_logistic(features, labels, data.train.classes, _STRENGTH).layers()
        return {"words": Candidate(head, {"phrases": sum(map(len, giveaways.values()))})}
