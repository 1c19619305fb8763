"""The instrument itself: a real GPU must give the same answers."""

import pytest
from device_work import break_a_rule


@pytest.mark.parametrize(
    ("code", "waits"),
    [
        ("(x @ x + torch.tensor(2.0)).max(1)", 0),
        ("host.to(x.device, non_blocking=True), x.new_ones(3)", 0),
        ("x.sum().item()", 1),
        ("bool(x.any())", 1),
        ("x.tolist()", 1),
        ("x.cpu(), x.cpu()", 2),
        ("host.to(x.device)", 1),
        ("x.new_tensor([1.0, 2.0])", 1),
        ("x[x > 0]", 1),
        ("x[[1, 0]]", 1),
        ("x.nonzero()", 1),
    ],
)
def test_waits_are_counted(code, waits, on_device):
    assert on_device(break_a_rule, code) == waits


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x + host", "same device"),
        ("torch.cat([x, host])", "same device"),
        ("host[x.long()]", "same device"),
        ("x.numpy()", "numpy"),
        ("x.long() @ x.long()", "implement"),
    ],
)
def test_what_a_gpu_refuses_is_refused(code, message, on_device):
    assert message in on_device(break_a_rule, code)


def test_it_draws_its_own_random_numbers(on_device):
    code = """
draws = []
for device in (x.device, x.device, "cpu"):
    torch.manual_seed(1)
    draws.append(torch.rand(9, device=device).cpu())
assert draws[0].equal(draws[1]) and not draws[0].equal(draws[2])
"""
    assert on_device(break_a_rule, code) == 2


def test_autocast_follows_cudas_lists(on_device):
    code = """
with torch.autocast(x.device.type, torch.bfloat16):
    assert ((x @ x).dtype, (x @ x).softmax(1).dtype) == (torch.bfloat16, torch.float32)
"""
    assert on_device(break_a_rule, code) == 0
