import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from hf_divbias.heads.linear import Space, fit_logistic
from hf_divbias.models.bank import apply_head


@pytest.mark.parametrize("shape", [(60, 5), (12, 40)])
def test_logistic_regression_agrees_with_scikit_learn(shape):
    rng = np.random.default_rng(0)
    features = (3 + 2 * rng.normal(size=shape)).astype(np.float32)
    labels, weights, space = np.arange(len(features)) % 3, rng.uniform(1, 2, len(features)), Space.of(features)
    head = space.head(*fit_logistic(space(features), torch.tensor(labels), 3, 0.5, torch.tensor(weights).float()))
    wanted = LogisticRegression(C=2, tol=1e-8).fit(space(features).numpy(), labels, weights)
    found = apply_head(head, torch.tensor(features), 0).softmax(-1)
    np.testing.assert_allclose(found, wanted.predict_proba(space(features).numpy()), atol=3e-3)
