import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from torch import nn

import hsinet
from hsinet.config.compose import compose_settings
from hsinet.evaluation.splits import Member
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.formats.stored.settings import VERSION_1_DEFAULTS
from hsinet.inference.spec import ModelSpec
from hsinet.nn.network import HASH_LIMIT, hash_random
from hsinet.nn.own_module import ModuleBody
from hsinet.training.engine import fit_pack
from hsinet.training.settings import FitSettings

BANDS = 12


def normed(bands, outputs):
    return nn.Sequential(nn.Linear(bands, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, outputs))


def dropping(bands, outputs):
    convolution = nn.Sequential(
        nn.Unflatten(1, (1, bands)), nn.Conv1d(1, 2, 3, bias=False), nn.BatchNorm1d(2)
    )
    return nn.Sequential(convolution, nn.Tanh(), nn.Flatten(), nn.Dropout(0.3), nn.LazyLinear(outputs))


class Awkward(nn.Module):
    """vmap refuses its recurrence, its noise and its branch. One parameter is unused and one is frozen."""

    def __init__(self, bands, outputs):
        super().__init__()
        self.memory, self.norm = nn.LSTM(3, 4, batch_first=True, bias=False), nn.BatchNorm1d(4, momentum=None)
        self.last, self.unused = nn.Linear(4, outputs), nn.Linear(2, 2)
        self.last.bias.requires_grad_(False)
        self.register_buffer("order", torch.randperm(bands))

    def forward(self, x):
        if self.training and x.abs().max().item() > 0:
            x = x + 0.1 * torch.randn_like(x)
        return self.last(self.norm(self.memory(x[:, self.order].unflatten(1, (-1, 3)))[0][:, -1]))


@pytest.fixture(scope="module")
def samples():
    x = np.random.default_rng(0).normal(size=(60, BANDS))
    bands = Bands(np.arange(BANDS) + 500.0, np.full(BANDS, ""))
    return Samples(Task(bands, ("y",)), x, x[:, :1] - np.abs(x[:, 1:2]), np.arange(60) // 3)


def configured(module, **own):
    config = compose_settings(
        "train", ["model=mlp", "experiment=plain", "preprocess=autoscale", "trainer.max_epochs=4"]
    )
    model = (
        VERSION_1_DEFAULTS["module"]
        | {
            "augment": config["augment"],
            "_target_": "hsinet.models.own_module.OwnModule",
            "name": "own",
            "batch_size": 8,
            "lr": 0.01,
        }
        | own
    )
    return config | {
        "model": model | {"module": {"_target_": f"{__name__}.{module.__name__}", "_partial_": True}}
    }


@pytest.mark.parametrize(("module", "batched"), [(dropping, True), (Awkward, False)])
@pytest.mark.parametrize("patience", [None, 1])
def test_a_member_ends_in_a_pack_as_it_does_alone(samples, module, batched, patience):
    config = configured(module, patience=patience)
    members = [Member(np.arange(60) < rows, seed) for seed, rows in enumerate((24, 54, 39, 45))]
    members[1] = replace(members[1], settings={"lr": 0.02})
    members[3] = replace(members[3], settings={"lr": 1e30})
    callers = torch.get_rng_state()
    pack = fit_pack(FitSettings.from_config(config), samples, members, keep=[0])
    assert torch.equal(callers, torch.get_rng_state())
    for index in range(3):
        alone = fit_pack(FitSettings.from_config(config), samples, [members[index]]).predictions[0]
        assert np.isfinite(alone[54:]).all()
        np.testing.assert_allclose(pack.predictions[index], alone, atol=1e-5)
    restored = ModelSpec.from_config(config).build(samples.task, pack.states[0])
    assert restored.body.batched is batched
    np.testing.assert_allclose(
        restored.predict(torch.tensor(samples.x))[0, 24:], pack.predictions[0, 24:], atol=1e-5
    )


def test_it_trains_as_plain_pytorch_does(samples):
    member = Member(np.arange(60) < 40, seed=5)
    ours = fit_pack(
        FitSettings.from_config(configured(normed, patience=None)),
        samples,
        [Member(np.arange(60) < 56), member],
    ).predictions[1]
    rng = np.random.default_rng([member.seed, 0])
    with torch.random.fork_rng():
        torch.manual_seed(int(rng.integers(2**63)))
        plain = normed(BANDS, 1)
    x, y = (torch.tensor(each) for each in (samples.x, samples.y))
    z, target = (((each - each[:40].mean(0)) / each[:40].std(0)).float() for each in (x, y))
    optimizer = torch.optim.Adam(plain.parameters(), lr=0.01)
    key = torch.tensor(rng.integers(HASH_LIMIT))
    for epoch in range(4):
        for rows in hash_random(hash_random(key, epoch), torch.arange(40)).argsort().view(5, 8):
            optimizer.zero_grad()
            nn.functional.mse_loss(plain(z[rows]), target[rows]).backward()
            optimizer.step()
    expected = plain.eval()(z[40:]).detach() * y[:40].std() + y[:40].mean()
    np.testing.assert_allclose(ours[40:], expected, atol=1e-4)


def test_dropout_differs_by_member_and_by_call_and_rests_in_evaluation():
    class Twice(nn.Linear):
        def forward(self, x):
            return (
                torch.cat([nn.functional.dropout(x, 0.25, self.training) for _ in range(2)], 1)
                + 0 * self.bias
            )

    body = ModuleBody(Twice, 100, 200)
    weights = {
        name: torch.tensor(np.stack([each] * 2))
        for name, each in body.initial(np.random.default_rng(0)).items()
    }
    x = torch.ones(2, 50, 100)
    output = body.training_pass(weights, x, torch.tensor([1, 2]))
    kept = (output > 0).unflatten(2, (2, 100)).transpose(1, 2).reshape(4, -1).double()
    assert body.batched
    assert output.max() == pytest.approx(1 / 0.75)
    assert kept.mean(1).tolist() == pytest.approx([0.75] * 4, abs=0.03)
    assert (kept.corrcoef() - torch.eye(4)).abs().max() < 0.06
    assert (body(weights, x) == 1).all()


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda bands, outputs: nn.Linear(bands, 7), r"here \(2, 3\), but gives \(2, 7\)"),
        (lambda bands, outputs: nn.Linear(5, outputs), "failed on 12 bands"),
        (lambda bands, outputs: 1 / 0, r"test_own_module.py, line \d+: ZeroDivisionError"),
        (lambda bands: nn.Linear(bands, 3), r"Module\(bands, outputs"),
    ],
)
def test_a_module_of_the_wrong_shape_is_explained(factory, message):
    with pytest.raises(hsinet.InputError, match=message):
        ModuleBody(factory, BANDS, 3)


@pytest.mark.usefixtures("without_pictures")
def test_the_manuals_example(cli, trial_table, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "restored afterwards")
    trial_table.to_csv("trial.csv", index=False)
    page = (Path(__file__).parents[2] / "docs/research.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    names = {}
    for language, text in blocks:
        if named := re.match(r"# (mine/\S+)", text):
            Path(named[1]).parent.mkdir(exist_ok=True)
            Path(named[1]).write_text(text)
            Path("mine/trainer").mkdir(exist_ok=True)
            trainer = compose_settings("train")["trainer"] | {
                "max_epochs": 15
            }  # our default.yaml is then hidden by this one
            Path("mine/trainer/default.yaml").write_text(yaml.safe_dump(trainer))
        elif language == "sh":
            for command in text.replace("\\\n", "").splitlines():
                assert (done := cli(*shlex.split(command)[1:])).status == 0, done.err
        else:
            exec(text, names)
    assert set(pd.read_csv("runs/board/leaderboard.csv")["model"]) == {"residual", "mlp", "pls"}
    assert names["swept"].metrics["models"]["residual"]["lignin"]["r2"] > 0.2
    np.testing.assert_allclose(
        hsinet.load("runs/board/models/residual", "mine").predict(trial_table)["lignin"],
        names["predicted"]["lignin"],
    )
    assert len(pd.read_csv("predicted.csv")) == len(trial_table)
    refused = cli("predict", "runs/widths", "trial.csv", "--out", "other.csv")
    assert refused.status == 2
    assert "--config-dir" in refused.err
