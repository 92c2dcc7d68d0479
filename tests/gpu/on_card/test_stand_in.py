"""The stand-in refuses what a GPU refuses, and goes wrong where a GPU does."""

import pytest
import torch

from hsinet.training.graphs import Replayer, capture

WAITS = {
    "item": lambda x: x.sum().item(),
    "mask": lambda x: x[x > 0],
    "list of indices": lambda x: x[[0]],
    "nonzero": lambda x: x.nonzero(),
    "to the host": lambda x: x.tolist(),
    "from the host": lambda x: x.new_tensor([1.0]),
    "error code": lambda x: torch.linalg.cholesky(x.exp().diag()),
}


def test_the_host_may_give_scalars_and_indices():
    x = torch.ones(2, 2, device="card")
    assert (x * torch.tensor(2.0))[torch.tensor([0])].cpu().numpy().tolist() == [[2, 2]]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x + torch.ones(2), "same device"),
        (lambda x: x + x.to("card:1"), "same device"),
        (lambda x: x.numpy(), "convert card:0"),
        (lambda x: x.long() @ x.long(), "not implemented"),
        (lambda x: torch.ones(2)[x.long()], "indices should be"),
    ],
)
def test_what_a_card_refuses(misuse, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        misuse(torch.ones(2, 2, device="card"))


def test_memory_is_limited_and_comes_back(machine, no_garbage_collector):
    card = machine.cards[1]
    card.memory_limit = card.used_memory + 1000
    view = torch.ones(200, device=card.device)[:1]
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(200, device=card.device)
    del view
    assert torch.ones(200, device=card.device).sum() == 200


def test_autocast_lowers_products():
    x = torch.ones(2, 2, device="card")
    with torch.autocast("card", torch.bfloat16):
        assert ((x @ x).dtype, (x + x).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("layer", [torch.nn.GRU, torch.nn.LSTM])
def test_recurrent_layers_agree_with_the_cpu(layer):
    module = layer(3, 4)
    x = torch.linspace(-1, 1, 30).view(5, 2, 3)
    expected = module(x)[0].detach()
    torch.testing.assert_close(module.to("card")(x.to("card"))[0].cpu(), expected)


def test_a_capture_runs_nothing_and_a_replay_runs_no_python():
    total = torch.zeros(2, device="card")
    numbers = iter([1, 10, 100])
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = capture(lambda: total.add_(next(numbers)))
        assert not total.any()
        graph.replay()
        graph.replay()
    assert total.tolist() == [2, 2]


def test_freeing_a_graph_spoils_the_others_of_its_stream():
    total = torch.zeros(2, device="card")
    with torch.cuda.stream(torch.cuda.Stream()):
        graphs = [capture(total.zero_), capture(total.zero_)]
        graphs.pop()
        with pytest.raises(AssertionError, match="was freed"):
            graphs.pop().replay()


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_spoils_a_capture_and_the_replayer_finds_it_beforehand(wait):
    total = torch.zeros(2, device="card")
    with torch.cuda.stream(torch.cuda.Stream()):
        with pytest.raises(AssertionError, match="during a capture"):
            capture(lambda: wait(total))
        replayer = Replayer([total])
        replayer.run(lambda: wait(total.add_(1)))
    assert replayer.refusal and total.tolist() == [1, 1]
