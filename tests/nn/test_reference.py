"""The five reference architectures. tests/models/test_every_model.py trains, saves and loads each of them."""

import inspect
from pydoc import locate

import numpy as np
import pytest
import torch
from torch import nn

import hsinet
from hsinet import InputError
from hsinet.config.compose import compose_settings
from hsinet.nn.own_module import ModuleBody, is_dense
from hsinet.nn.reference import GRU, INPUT_SCALE, EncoderBlock, Transformer

NAMES = ["wide_cnn", "deepspectra", "resnet", "transformer", "gru"]


@pytest.mark.parametrize("name", NAMES)
def test_it_has_its_files_defaults_takes_any_count_of_bands_and_runs_as_one_call(name):
    listed = compose_settings("train", [f"model={name}"])["model"]["module"]
    architecture = locate(listed["_target_"])
    arguments = list(inspect.signature(architecture).parameters.values())[2:]
    assert {one.name: one.default for one in arguments} == {
        key: listed[key] for key in listed if key[0] != "_"
    }
    for bands in (1, 2, 7, 33, 65, 500):
        spectra = torch.randn(4, bands, requires_grad=True)
        outputs = architecture(bands, 3)(spectra)
        assert outputs.shape == (4, 3)
        assert torch.autograd.grad(outputs.square().sum(), spectra)[0].all()  # no band is skipped
    body = ModuleBody(architecture, 40, 2)
    assert body.batched and not is_dense(body)


def test_the_recurrent_cell_is_torchs():
    ours, theirs = GRU(24, 2, patches=4, width=5), nn.GRU(6, 5, batch_first=True)
    theirs.weight_ih_l0, theirs.bias_ih_l0 = ours.from_input.weight, ours.from_input.bias
    theirs.weight_hh_l0, theirs.bias_hh_l0 = ours.from_state.weight, ours.from_state.bias
    spectra = torch.randn(3, 24)
    torch.testing.assert_close(
        ours(spectra), ours.last(theirs(INPUT_SCALE * spectra.view(3, 4, 6))[0].flatten(1))
    )


def test_the_encoder_block_is_torchs():
    ours = EncoderBlock(8, heads=2)
    theirs = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
    attention = theirs.self_attn
    attention.in_proj_weight, attention.in_proj_bias = ours.query_key_value.parameters()
    attention.out_proj = ours.merge
    theirs.linear1, theirs.linear2 = ours.dense[1], ours.dense[3]
    tokens = torch.randn(3, 5, 8)
    torch.testing.assert_close(ours(tokens), theirs(tokens))


def test_a_size_that_cannot_be_is_refused_by_its_name(trial_table):
    with pytest.raises(InputError, match=r"^model\.module\.patches must"):
        hsinet.train(trial_table, "lignin", overrides=["model=gru", "model.module.patches=0"])
    with pytest.raises(InputError, match="multiple of"):
        Transformer(10, 1, heads=3)


def test_it_trains_under_the_rank_head(trial_table):
    overrides = ["model=resnet", "model.steps=4", "+training=rank_head"]
    ranked, plain = (
        hsinet.train(trial_table, "lignin", fold="batch", overrides=lines).predictions["predicted"]
        for lines in (overrides, overrides[:2])
    )
    assert np.isfinite(ranked).all() and not np.allclose(ranked, plain)
