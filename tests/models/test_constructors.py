"""Models built in Python, or by Hydra alone, are those that the commands build."""

import inspect
from pydoc import locate

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from lightning.pytorch import LightningModule

from hsinet import InputError, models
from hsinet.building import build
from hsinet.config.compose import compose_settings, group_options
from hsinet.evaluation.study import Task
from hsinet.formats.bands import Bands
from hsinet.inference.spec import ModelSpec, torch_target
from hsinet.models.one_by_one import OneByOne
from hsinet.nn.network import OPTIMIZER_NAMES, SCHEDULER_NAMES
from hsinet.preprocessing.pipeline import Preprocess
from hsinet.training.optimizer import OPTIMIZERS, SCHEDULERS

VARIANTS = {"random_forest", "mlp_rank", "conv1d_rank"}  # other settings of a class that has its own file
MODULES = {"wide_cnn", "deepspectra", "resnet", "transformer", "gru"}  # see tests/nn/test_reference.py
BANDS = Bands(np.arange(1000.0, 1600.0), np.repeat("", 600))


class Ridge(OneByOne):
    def __init__(self, preprocess, alpha):
        super().__init__(preprocess)
        self.alpha = alpha


def defaults(cls):
    found = {}
    for base in reversed(cls.torch_class.__mro__):
        if base.__module__.startswith("hsinet."):
            found |= {
                name: slot.default for name, slot in inspect.signature(base.__init__).parameters.items()
            }
    return {name: list(value) if isinstance(value, tuple) else value for name, value in found.items()}


def instantiated(*overrides):
    with initialize_config_module("hsinet.configs", version_base="1.3"):
        return instantiate(compose("train", list(overrides)).model)


def preprocessed(preprocess):
    preprocess.bind(BANDS)
    x = torch.as_tensor(np.random.default_rng(0).random((140, len(BANDS))))
    preprocess.fit(x, torch.ones(1, len(x), dtype=torch.bool))
    return preprocess(x)


@pytest.mark.parametrize("name", sorted(set(group_options("model")) - VARIANTS - MODULES))
def test_a_constructors_defaults_are_those_of_its_file(name):
    config = compose_settings("train", [f"model={name}"])
    cls = getattr(models, config["model"].pop("_target_").rpartition(".")[2])
    del config["model"]["name"], config["preprocess"]["_target_"]
    if "augment" in config["model"]:
        assert build(config["model"].pop("augment")) == cls().augment
    assert config["model"] == {key: defaults(cls)[key] for key in config["model"]}
    assert torch.equal(preprocessed(cls().preprocess), preprocessed(Preprocess(**config["preprocess"])))


@pytest.mark.parametrize("name", group_options("model"))
def test_hydra_builds_a_model_with_the_composed_preprocessing(name):
    model = instantiated(f"model={name}", "preprocess=snv", "preprocess.keep=[[1000,1099]]")
    model.bind(Task(BANDS, ("trait",), ("a", "b") if name == "lda" else ()))
    expected = Preprocess(keep=[[1000, 1099]], scatter="snv")
    assert torch.equal(preprocessed(model.preprocess), preprocessed(expected))


def test_hydra_builds_a_users_model_whose_constructor_takes_no_name(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/ridge.yaml").write_text(f"_target_: {__name__}.Ridge\nname: ridge\nalpha: 2.0")
    model = instantiated(f"hydra.searchpath=['file://{tmp_path}']", "model=ridge", "preprocess=center")
    assert (type(model), model.alpha, model.preprocess.scale) == (Ridge, 2.0, False)


def test_old_buffer_names_are_migrated_only_in_the_models_that_had_them():
    state = {"level": torch.zeros(1, 1), "spread": torch.ones(1, 1)}
    network, users = models.MLP(), Ridge(None, 1.0)
    network.restore(state)
    users.restore(state)
    assert (network.target_mean.item(), network.target_std.item()) == (0, 1)
    assert set(users.state_dict()) == {"level", "spread"}


def test_an_experiment_sets_the_chosen_model_and_an_override_wins():
    model = compose_settings("train", ["model.batch_size=7", "experiment=eucalyptus", "model=conv1d_rank"])[
        "model"
    ]
    assert (model["batch_size"], model["patience"]) == (7, None)
    assert compose_settings("train", ["experiment=scots_pine", "model=extra_trees"])["model"]["trees"] == 500


class Doubled(models.PLS):
    def forward(self, spectra):
        return 2 * super().forward(spectra)


def test_the_commands_refuse_a_forward_that_they_would_not_call():
    spec = ModelSpec({"_target_": f"{__name__}.Doubled"}, compose_settings("train", [])["preprocess"])
    with pytest.raises(InputError, match=r"Doubled\.forward has no effect"):
        spec.build(Task(BANDS, ("trait",)))


@pytest.mark.parametrize("name", models.__all__)
def test_a_public_model_is_a_thin_module_around_plain_torch(name):
    public = getattr(models, name)
    for cls in (public, public.torch_class):
        assert len([base for base in cls.__mro__ if base.__module__.startswith("hsinet")]) <= 3
    assert not issubclass(public.torch_class, LightningModule)
    assert locate(torch_target(f"{public.__module__}.{name}")) is public.torch_class


def test_every_optimiser_and_scheduler_that_a_setting_may_name_can_be_made():
    assert (set(OPTIMIZER_NAMES), set(SCHEDULER_NAMES)) == (set(OPTIMIZERS), set(SCHEDULERS))
