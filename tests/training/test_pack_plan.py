import numpy as np

from hsinet.config.compose import compose_settings
from hsinet.evaluation.study import Samples, Task
from hsinet.formats.bands import Bands
from hsinet.training import engine
from hsinet.training.settings import FitSettings


def test_packs_fit_the_memory_that_this_process_may_take(monkeypatch):
    task = Task(Bands.from_wavelengths(np.arange(400.0, 900)), ("y",))
    samples = Samples(task, np.zeros((200, 500)), np.zeros((200, 1)), np.arange(200))
    fit = FitSettings.from_config(
        compose_settings("train", ["model=kernel_ridge", "trainer.accelerator=cpu"])
    )
    member = fit.spec.build(task).member_bytes(samples)
    monkeypatch.setattr(engine, "free_memory", lambda: 8 * member)
    assert [pack.stop - pack.start for pack in engine.plan_packs(fit, samples, 12)] == [4, 4, 4]
