import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gossipjob.boost import Booster, boost


@given(st.integers(0, 1024), st.integers(0, 5000), st.integers(1, 10**6))
def test_the_boost_starts_at_one_and_rises_to_at_most_the_root_of_the_size(workers, job_step, steps):
    assert boost(workers, 0, steps) == 1
    assert boost(1, job_step, steps) == pytest.approx(1)
    now, later = boost(workers, job_step, steps), boost(workers, job_step + 1, steps)
    assert 1 - 1e-9 <= now <= later + 1e-9 <= max(workers, 1) ** 0.5 + 2e-9


def stepped(kind, factor, step=lambda optimizer: optimizer.step(), **settings):
    torch.manual_seed(0)
    x = torch.nn.Parameter(torch.randn(4, 4))
    optimizer = kind([x], **settings)
    booster = Booster([optimizer])
    booster.factor, before = factor, optimizer.state_dict()["param_groups"]
    for _ in range(3):
        x.grad = torch.randn(4, 4)
        step(optimizer)
    assert optimizer.state_dict()["param_groups"] == before
    return x.detach()


@pytest.mark.parametrize(
    ("name", "rate", "decay"),
    [
        ("AdamW", 0.02, 0.05),
        ("Muon", 0.02, 0.05),
        ("Adam", 0.02, 0.1),
        ("RMSprop", 0.02, 0.1),
        ("SGD", 0.01, 0.1),
    ],
)
def test_a_boost_lengthens_the_step_but_not_the_decay_and_leaves_no_trace(name, rate, decay):
    kind = getattr(torch.optim, name)
    torch.testing.assert_close(
        stepped(kind, 2, lr=0.01, weight_decay=0.1), stepped(kind, 1, lr=rate, weight_decay=decay)
    )


@pytest.mark.parametrize("by_name", [False, True])
def test_a_closure_sees_the_scripts_own_rate(by_name):
    seen = []

    def step(optimizer):
        def closure():
            seen.append(optimizer.param_groups[0]["lr"])

        optimizer.step(closure=closure) if by_name else optimizer.step(closure)

    torch.testing.assert_close(
        stepped(torch.optim.Adam, 2, step, lr=0.01), stepped(torch.optim.Adam, 1, lr=0.02)
    )
    assert seen == [0.01] * 3


def test_a_step_that_raises_does_not_boost_the_next_twice():
    def step(optimizer):
        [x] = optimizer.param_groups[0]["params"]
        gradient, x.grad = x.grad, x.grad.to_sparse()
        with pytest.raises(RuntimeError, match="sparse"):
            optimizer.step()
        x.grad = gradient
        optimizer.step()

    torch.testing.assert_close(
        stepped(torch.optim.Adam, 2, step, lr=0.01), stepped(torch.optim.Adam, 1, lr=0.02)
    )
