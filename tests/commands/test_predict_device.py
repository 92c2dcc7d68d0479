import pandas as pd
import pytest
import torch

import hsinet
from hsinet.errors import InputError
from hsinet.solvers.model import TorchModel


@pytest.mark.parametrize("model", ["pls", "auto", "mlp", "conv1d"])
def test_a_moved_model_is_a_whole_copy_that_predicts_the_same(trial_table, model):
    quick = ["trainer.max_epochs=1"] * (model in ("mlp", "conv1d"))
    run = hsinet.train(
        trial_table, "lignin", group="family", overrides=[f"model={model}", "split.folds=2", *quick]
    )
    moved = run.model.to("meta").parts[0].model
    assert all(tensor.is_meta for tensor in moved.state_dict().values())
    if model != "auto":  # which reads its layout back from the device
        assert moved.predict(torch.zeros(3, 40, dtype=torch.float64, device="meta")).is_meta
    placed = hsinet.predict(run, trial_table, overrides=["trainer.accelerator=cpu"])
    pd.testing.assert_frame_equal(placed.predictions, run.model.predict(trial_table), check_exact=True)


def test_predict_goes_to_a_gpu_only_when_asked_and_says_if_there_is_none(trial_table, monkeypatch):
    run = hsinet.train(trial_table, "lignin", group="family", overrides=["model=pls"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="no CUDA GPU"):
        hsinet.predict(run, trial_table, overrides=["trainer.accelerator=gpu"])
    with pytest.raises(InputError, match=r"trainer\.accelerator"):
        hsinet.predict(run, trial_table, overrides=["trainer.accelerator=tpu"])
    devices = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(TorchModel, "to", lambda model, device: devices.append(device.type) or model)
    hsinet.predict(run, trial_table)
    hsinet.predict(run, trial_table, overrides=["trainer.accelerator=auto"])
    assert devices == ["cuda"]
