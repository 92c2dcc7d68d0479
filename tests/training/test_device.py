"""Which GPUs the installed PyTorch can use. The expected answers follow NVIDIA's rules for compatibility."""

import pytest
import torch

import hsinet
from hsinet import InputError
from hsinet.training.engine import memory_budget
from hsinet.training.settings import TrainerSettings, resolve_device

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.fixture
def with_gpu(monkeypatch):
    def pretend(architectures, capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Some GPU")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)

    return pretend


@pytest.mark.parametrize(
    ("architectures", "capability", "usable"),
    [
        (CUDA_13, (6, 1), False),  # GTX 1080
        (CUDA_13, (7, 0), False),  # V100: the same major version as sm_75, but an earlier minor one
        (CUDA_13, (7, 5), True),
        (CUDA_13, (8, 9), True),  # RTX 4090, by sm_86
        (CUDA_13, (10, 3), True),
        (CUDA_13, (11, 0), False),  # between two major versions, and before the PTX
        (CUDA_13, (13, 0), True),  # by the PTX
        (CUDA_13, (8, 7), False),  # Jetson Orin
        ("sm_87", (8, 7), True),
        ("sm_50 sm_60 sm_70 sm_80 sm_90", (6, 1), True),
        ("sm_50 sm_60 sm_70 sm_80 sm_90", (12, 0), False),  # too new
        ("sm_90a compute_90a", (9, 0), True),
        ("sm_90a compute_90a", (10, 0), False),
        ("sm_100a", (10, 3), False),
        ("sm_100f", (10, 3), True),
        ("compute_100f", (12, 0), False),
        ("gfx90a gfx942", (9, 4), True),  # ROCm
        ("", (8, 0), True),
    ],
)
def test_a_gpu_is_used_only_if_pytorch_has_code_for_it(with_gpu, architectures, capability, usable):
    with_gpu(architectures, capability)
    assert resolve_device("auto") == torch.device("cuda:1" if usable else "cpu")
    assert resolve_device("cpu") == torch.device("cpu")


def test_a_driver_that_is_too_old_means_the_cpu_or_a_refusal(monkeypatch, caplog, trial_table):
    """Torch's own ``is_available`` runs here. The driver's tools list a GPU, but CUDA itself finds none."""

    def start_cuda():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as importing Lightning does
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0, raising=False)
    for name in ("get_device_capability", "get_rng_state_all"):
        monkeypatch.setattr(torch.cuda, name, start_cuda)

    run = hsinet.train(trial_table, "lignin", group="family", overrides=["model=mlp", "model.steps=2"])
    assert run.predictions["predicted"].notna().all()
    assert "Running on the CPU. PyTorch cannot start CUDA: The NVIDIA driver" in caplog.text
    with pytest.raises(InputError, match=r"accelerator=cuda, but .*too old"):
        resolve_device("cuda")


def test_packs_may_take_half_of_what_is_free_on_the_callers_gpu(with_gpu, monkeypatch):
    with_gpu(CUDA_13, (9, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: [(2, 80), (60, 80)][device.index])
    assert memory_budget(TrainerSettings("auto", None, "32-true", None)) == 30
