"""Import this module to let transformers' Auto classes and `pipeline` open our own model types."""

from transformers import AutoConfig, AutoModel, AutoModelForImageClassification, AutoModelForSequenceClassification

from hf_divbias.models.multi_head import MultiHeadModel
from hf_divbias.models.one_head import OneHeadModel
from hf_divbias.models.toy import ToyModel

for _model, _loaders in (
    (MultiHeadModel, [AutoModel]),
    (OneHeadModel, [AutoModelForImageClassification, AutoModelForSequenceClassification]),
    (ToyModel, [AutoModelForSequenceClassification]),
):
    AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    for _loader in _loaders:
        _loader.register(_model.config_class, _model, exist_ok=True)
