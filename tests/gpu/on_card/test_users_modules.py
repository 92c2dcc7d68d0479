"""A user's module that runs on the CPU also trains on the card, and its saved model then runs on either."""

import pickle
from collections import namedtuple
from functools import cached_property, lru_cache

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

import hsinet
from hsinet.datamodules import TableDataModule
from hsinet.models import OwnModule
from hsinet.simulation.trial import simulate_trial

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

TABLE = simulate_trial(families=8, trees=4, bands=12, tissues=(), seed=2).table
GLOBAL_CONSTANT = torch.ones(1)
Scaling = namedtuple("Scaling", ["gain", "shift"])


class LazyCaches(nn.Module):
    """Its first call fills them, on the device of that call's spectra."""

    def __init__(self, bands, outputs):
        super().__init__()
        self.linear = nn.Linear(bands, outputs)
        self.positions = None
        self.by_width = {}

    @cached_property
    def gain(self):
        return torch.full_like(self.linear.bias, 2).detach()

    def forward(self, x):
        if self.positions is None:
            self.positions = torch.rand(x.shape[1], device=x.device)
        if x.shape[1] not in self.by_width:
            self.by_width[x.shape[1]] = torch.linspace(0, 1, x.shape[1], device=x.device)
        return self.gain * self.linear(x * self.positions + self.by_width[x.shape[1]])


class CachedMethod(nn.Linear):
    @lru_cache  # noqa: B019
    def positions(self, bands):
        return torch.linspace(0, 1, bands, device=self.weight.device)

    def forward(self, x):
        return super().forward(x + self.positions(x.shape[1]))


class Window:
    def __init__(self, bands, owner):
        self.weights = torch.hann_window(bands)
        self.owner = owner


class Unregistered(nn.Module):
    """``module.to`` moves none of its constants."""

    LEVEL = torch.ones(1)

    def __init__(self, bands, outputs):
        super().__init__()
        self.linear = nn.Linear(bands, outputs)
        self.mixing = torch.randn(bands, bands) / bands
        self.scalings = [Scaling(torch.rand(bands), torch.rand(bands))]
        self.fixed_layers = [nn.Linear(bands, bands).requires_grad_(False)]
        self.window = Window(bands, self)

    def forward(self, x):
        x = self.fixed_layers[0](x @ self.mixing) * self.scalings[0].gain + self.scalings[0].shift
        return self.linear(x * self.window.weights + self.LEVEL)


class ChoosesItsDevice(nn.Module):
    def __init__(self, bands, outputs):
        super().__init__()
        self.device = "card" if torch.cuda.is_available() else "cpu"
        self.scan_device = "FieldSpec"
        self.linear = nn.Linear(bands, outputs).to(self.device)

    def forward(self, x):
        assert self.scan_device == "FieldSpec"
        return self.linear(x.to(self.device) + torch.ones(x.shape[1], device=self.device))


class AllKinds(LightningModule):
    """It has no steps of its own, so it trains in a pack. vmap refuses its recurrent layer."""

    def __init__(self, bands, outputs):
        super().__init__()
        self.parts = nn.ModuleList(kind(bands, 2) for kind in (LazyCaches, Unregistered, ChoosesItsDevice))
        self.recurrent = nn.GRU(2, 2)
        self.last = nn.Linear(2, outputs)

    def forward(self, x):
        x = x + torch.arange(x.shape[1], device=self.device) / 10
        return self.last(self.recurrent(torch.stack([part(x) for part in self.parts]))[0][-1])


class AllKindsWithSteps(AllKinds):
    def training_step(self, batch):
        return nn.functional.mse_loss(self.forward(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class UsesAGlobal(nn.Linear):
    def forward(self, x):
        return super().forward(x * GLOBAL_CONSTANT)


def train(module, accelerator="auto", **flags):
    overrides = ["split.folds=2", "trainer.max_epochs=3", f"trainer.accelerator={accelerator}"]
    return hsinet.train(TABLE, "lignin", group="family", model=module, overrides=overrides, **flags)


def assert_close(predicted, expected):
    np.testing.assert_allclose(predicted, expected, rtol=0, atol=1e-4 * TABLE["lignin"].std())


@pytest.mark.parametrize("module", [LazyCaches, Unregistered, AllKinds, AllKindsWithSteps])
def test_it_trains_as_on_the_cpu_and_its_saved_model_runs_on_either(module, machine):
    on_cpu = train(module, "cpu")
    expected = on_cpu.model.predict(TABLE)["lignin"]
    on_card = train(module)
    assert bool(machine.replays) == (module is not AllKindsWithSteps)
    assert_close(on_card.predictions["predicted"], on_cpu.predictions["predicted"])
    assert_close(on_card.model.predict(TABLE)["lignin"], expected)

    moved = on_card.model.to("card:1")
    assert_close(moved.predict(TABLE)["lignin"], expected)
    assert_close(moved.embed(TABLE), on_cpu.model.embed(TABLE))
    assert_close(moved.to("cpu").predict(TABLE)["lignin"], expected)
    spectra = torch.tensor(hsinet.read_table(TABLE).spectra)
    assert_close(moved.to_torch().cpu()(spectra).detach()[:, 0], expected)
    assert_close(on_card.model.to_torch().to("card")(spectra.to("card")).detach().cpu()[:, 0], expected)


def test_a_cache_that_cannot_be_moved_is_filled_on_the_card():
    assert_close(
        train(CachedMethod).predictions["predicted"], train(CachedMethod, "cpu").predictions["predicted"]
    )


@pytest.mark.usefixtures("without_pictures")
def test_a_run_folder_from_the_card_needs_no_card(machine, tmp_path):
    run = train(Unregistered, out=tmp_path / "run")
    machine.reset()
    loaded = hsinet.load(run.folder, model=Unregistered)
    assert_close(loaded.predict(TABLE)["lignin"], run.model.predict(TABLE)["lignin"])
    assert not machine.cards[0].operations


def test_it_trains_in_a_users_trainer_and_then_runs_on_the_cpu(machine):
    data = TableDataModule(TABLE, target="lignin", group="family")
    model = OwnModule(AllKinds)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_epochs=1, devices=[1], **options).fit(model, datamodule=data)
    assert machine.cards[1].operations
    spectra = data.test_dataloader().dataset.tensors[0]
    assert model.device.type == "cpu"
    on_cpu = model.eval()(spectra).detach()
    assert_close(model.to("card:1")(spectra).detach(), on_cpu)
    assert b"card:" not in pickle.dumps(model.cpu().body)


def test_a_tensor_that_cannot_be_moved_is_named_with_the_cure():
    with pytest.raises(hsinet.InputError, match=r"failed on card:0 at .*, line .*register_buffer"):
        train(UsesAGlobal)
