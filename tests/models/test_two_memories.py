"""No call mixes a card's tensors with the host's, from the table to the answers."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer

import hsinet
from hsinet import models
from hsinet.datamodules import TableDataModule
from hsinet.simulation.trial import simulate_trial
from tests.models.two_memories import CARD, on_card, with_a_card

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

TABLE = simulate_trial(families=12, trees=4, bands=24, tissues=(), seed=2).table
TABLE["grade"] = np.where(TABLE["lignin"] > TABLE["lignin"].median(), "high", "low")
TRAITS = ["lignin", "cellulose"]


def test_the_stand_in_sees_what_a_card_refuses():
    with with_a_card() as card:
        there = torch.ones(2, 2, device=CARD)
        (there * torch.tensor(2.0))[torch.tensor([0])].cpu().numpy()
        assert not card.faults
        (there + torch.ones(2)).numpy()
        torch.ones(2)[there.long() @ there.long() - 1]
    assert card.faults == {"add", "numpy", "matmul", "__getitem__"}


@pytest.mark.parametrize(
    ("target", "line"),
    [
        (TRAITS, "model=auto"),
        ("grade", "model=pls preprocess=emsc"),
        (TRAITS, "model=mlp_rank model.steps=2 model.dropout=0.1"),
        ("grade", "model=conv1d model.steps=2 augment=scatter"),
    ],
    ids=str,
)
def test_train_and_predict(target, line):
    with with_a_card() as card:
        run = hsinet.train(TABLE, target, group="family", overrides=["split.folds=2", *line.split()])
        run.model.to("cuda").predict(TABLE)
    assert card.calls_on_card and not card.faults


def test_select():
    with with_a_card() as card:
        hsinet.select(TABLE, TRAITS, "family", overrides=["split.repeats=1", "split.folds=2"])
    assert card.calls_on_card and not card.faults


@pytest.mark.parametrize("name", ["MLP", "OwnModule", "PLS"])
def test_a_checkpoint_from_a_card_answers_spectra_wherever_they_lie(name, tmp_path):
    def onto_the_card(storage, _):
        storage.on_card = True
        return storage

    kind, data = getattr(models, name), TableDataModule(TABLE, target="lignin", group="family")
    with with_a_card() as card:
        trainer = Trainer(max_epochs=1, logger=False, enable_progress_bar=False, default_root_dir=tmp_path)
        trainer.fit(kind(), datamodule=data)
        loaded = kind.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, onto_the_card).eval()
        spectra = data.test_dataloader().dataset.tensors[0]
        assert loaded.device == CARD
        assert on_card(loaded(spectra.to(CARD))) and not on_card(loaded(spectra))
        torch.testing.assert_close(loaded(spectra.numpy()), loaded(spectra))
    assert not card.faults
