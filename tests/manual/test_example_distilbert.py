import re

import pytest
import torch

transformers = pytest.importorskip("transformers")

import prune_distilbert  # noqa: E402


@pytest.mark.parametrize("structure", ["unstructured", "2:4"])
@torch.no_grad()
def test_a_small_distilbert_agrees_with_its_masked_dense_twin(structure, device, capsys):
    config = transformers.DistilBertConfig(
        vocab_size=50, dim=32, n_layers=2, n_heads=2, hidden_dim=64, initializer_range=0.3
    )
    model = transformers.DistilBertForMaskedLM(config).to(device).eval()
    tokens = torch.randint(50, (3, 9), device=device)
    prune_distilbert.compare(
        model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, None, structure, False
    )
    printed = capsys.readouterr().out
    assert "12 of 14 linear layers converted" in printed and "the masked dense model's at 100%" in printed
    assert "the unpruned model's at 100%" not in printed
    assert float(re.search(r"model's by (\S+) of", printed)[1]) < 1e-5
