"""The user's callbacks in hsinet's commands."""

import sys

import pytest

import hsinet
from hsinet import InputError

CODE = """
from lightning.pytorch import Callback

seen = []


class StopAfter(Callback):
    def __init__(self, epochs):
        self.epochs = epochs

    def on_train_epoch_end(self, trainer, module):
        seen.append(trainer.current_epoch)
        trainer.should_stop = trainer.current_epoch + 1 >= self.epochs


class EachBatch(Callback):
    def on_train_batch_end(self, *arguments):
        pass
"""
MLP = ["model=mlp", "model.scheduler=null", "model.patience=null", "split.folds=2"]


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_callbacks.py").write_text(CODE)
    (tmp_path / "callbacks").mkdir()
    (tmp_path / "callbacks/short.yaml").write_text("stop: {_target_: my_callbacks.StopAfter, epochs: 3}")
    yield tmp_path
    sys.modules.pop("my_callbacks", None)


def train(table, mine, *overrides):
    return hsinet.train(table, "lignin", group="family", config_dir=mine, overrides=[*MLP, *overrides])


@pytest.mark.parametrize(
    "words",
    [
        "callbacks=short",
        "+callbacks.stop._target_=my_callbacks.StopAfter +callbacks.stop.epochs=3",
    ],
)
def test_a_callback_that_stops_a_pack_keeps_what_was_learnt(words, trial_table, mine):
    stopped = train(trial_table, mine, "trainer.max_epochs=50", *words.split())
    assert sys.modules["my_callbacks"].seen == [0, 1, 2]
    assert stopped.predictions.equals(train(trial_table, mine, "trainer.max_epochs=3").predictions)


def test_a_callbacks_setting_can_be_swept(trial_table, mine):
    overrides = [*MLP, "callbacks=short", "callbacks.stop.epochs=1,3"]
    swept = hsinet.sweep(trial_table, "lignin", group="family", config_dir=mine, overrides=overrides)
    assert swept.trials["loss"].nunique() == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("+callbacks.a._target_=my_callbacks.EachBatch", "needs on_train_batch_end"),
        (
            "+callbacks.a._target_=lightning.pytorch.callbacks.EarlyStopping +callbacks.a.monitor=x",
            "patience",
        ),
        ("+callbacks.a._target_=lightning.pytorch.callbacks.ModelCheckpoint", "run folder holds the model"),
        ("+callbacks.a._target_=my_callbacks.StopAfter", "epochs"),
        ("+callbacks.a._target_=collections.Counter", "not a lightning"),
        ("+callbacks.a.epochs=3", "needs a _target_"),
        ("callbacks=shrot", "short"),
    ],
)
def test_a_callback_that_cannot_work_is_refused(words, message, trial_table, mine):
    with pytest.raises(InputError, match=message):
        train(trial_table, mine, *words.split())


def test_callbacks_are_idle_on_closed_forms(trial_table, mine):
    with pytest.raises(InputError, match="except on networks"):
        hsinet.train(trial_table, "lignin", config_dir=mine, overrides=["model=pls", "callbacks=short"])
