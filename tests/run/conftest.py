import pytest
import torch
from transformers import ViTConfig, ViTImageProcessor, ViTModel


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """Its tokens are little but the colours of their patches."""
    torch.manual_seed(0)
    config = ViTConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    config.update({"image_size": 16, "patch_size": 2})
    model, folder = ViTModel(config), tmp_path_factory.mktemp("vit")
    model.embeddings.patch_embeddings.projection.weight.data *= 20
    model.save_pretrained(folder)
    ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)
