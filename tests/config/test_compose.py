"""Composing settings with Hydra."""

import pytest
from hydra.core.config_store import ConfigStore

from hsinet.config import compose
from hsinet.config.given_modules import add_model_override
from hsinet.errors import InputError


@pytest.mark.parametrize(
    "override", ["split.fold=3", "seed.x=1", "hydra.job.name=x", "model.augment=null", "split.folds=2,3"]
)
def test_mistakes_are_refused(override):
    with pytest.raises(InputError):
        compose.compose_settings("train", ["model=mlp", override])


def test_a_class_and_a_config_file_of_the_same_name_do_not_mix(tmp_path):
    def namesake(bands, outputs): ...

    def module(overrides, config_dir):
        return compose.compose_settings("train", overrides, config_dir)["model"]["module"]["_target_"]

    (tmp_path / "model").mkdir()
    (tmp_path / "model/namesake.yaml").write_text(
        "defaults: [/training/module, _self_]\nmodule: {_target_: torch.nn.Linear}"
    )
    assert module(add_model_override(namesake, None), None).endswith(".namesake")
    assert "namesake" not in repr(ConfigStore.instance().repo)
    assert module(["model=namesake"], tmp_path) == "torch.nn.Linear"
    assert module(add_model_override(namesake, None, tmp_path), tmp_path).endswith(".namesake")


def test_a_file_in_the_config_dir_is_read_again(tmp_path):
    (tmp_path / "split").mkdir()
    for folds in (3, 4):
        (tmp_path / "split/mine.yaml").write_text(f"defaults: [kfold, _self_]\nfolds: {folds}")
        assert (
            compose.compose_settings("train", ["split=mine", "seed=1"], tmp_path)["split"]["folds"] == folds
        )


def test_select_suggests_no_model_since_it_takes_none():
    with pytest.raises(InputError, match="has no setting") as refusal:
        compose.compose_settings("select", ["model.patience=3"])
    assert "model=" not in str(refusal.value)
