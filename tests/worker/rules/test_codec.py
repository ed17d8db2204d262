import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gossipjob.contract import BIT_WIDTHS
from gossipjob.rules.codec import BLOCK, Code, decode, encode
from gossipjob.rules.weights import Weights


def coded(values, bits):
    code = Code.empty(len(values), bits, values.device)
    torch._foreach_copy_(code.rows(), encode(values.clone(), bits))
    return code


@pytest.mark.parametrize(("bits", "error"), [(1, 0.61), (2, 0.35), (4, 0.12), (8, 0.01)])
def test_codes_are_packed_and_near_the_best_error_for_their_width(bits, error):
    values = torch.randn(100, BLOCK)
    code = coded(values, bits)
    assert code.data.dtype == torch.uint8
    assert 8 * len(code.data) / values.numel() == bits + 64 / BLOCK
    assert (decode(code.rows()) - values).norm() / values.norm() < error


@given(
    st.sampled_from(BIT_WIDTHS), st.integers(0, 999), st.integers(1, 6), st.integers(-12, 12), st.floats(0, 1)
)
def test_a_code_misses_less_than_the_block_however_heavy_its_tails(bits, seed, power, exponent, density):
    torch.manual_seed(seed)
    values = torch.randn(4, BLOCK) ** power * 10.0**exponent * (torch.rand(4, BLOCK) < density)
    values[:, 0] += 10.0**exponent
    missed = decode(coded(values, bits).rows()) - values
    assert (missed.double().norm(dim=1) < values.double().norm(dim=1)).all()


@pytest.mark.parametrize("bits", BIT_WIDTHS)
def test_zeros_stay_zeros(bits):
    assert not decode(coded(torch.zeros(2, BLOCK), bits).rows()).any()


@pytest.mark.parametrize("bits", BIT_WIDTHS)
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -3e38])
def test_a_value_that_would_not_decode_to_a_finite_one_shows(bits, poison):
    values = torch.randn(3, BLOCK)
    assert coded(values, bits).is_finite()
    values[1, 7:99] = poison
    assert not coded(values, bits).is_finite()


@given(st.lists(st.integers(0, 700), min_size=1, max_size=8).filter(any), st.data())
def test_a_span_of_weights_is_that_span_of_their_concatenation(sizes, data):
    tensors = [torch.randn(size) for size in sizes]
    weights, before = Weights(tensors), torch.cat(tensors)
    start = data.draw(st.integers(0, weights.blocks - 1))
    stop = data.draw(st.integers(start + 1, weights.blocks))
    span = slice(start * BLOCK, stop * BLOCK)

    read = weights.read(slice(start, stop)).clone()
    assert torch.equal(read.flatten()[: len(before[span])], before[span])
    weights.add(slice(start, stop), read, 1.0)
    before[span] *= 2
    assert torch.equal(torch.cat(tensors), before)


def test_weights_follow_channels_last_half_and_moved_parameters():
    conv = torch.nn.Parameter(torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last))
    half = torch.nn.Parameter(torch.ones(5, dtype=torch.bfloat16))
    weights = Weights([conv, half])
    conv.data = conv.data + 1
    weights.refresh()
    weights.add(slice(0, 1), weights.read(slice(0, 1)), 1.0)
    assert (conv == 4).all()
    assert (half == 2).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_corrections_too_small_for_half_weights_still_add_up(dtype):
    x = torch.full([40 * BLOCK], 1.5, dtype=dtype)
    weights, generator_state = Weights([x]), torch.get_rng_state()
    for _ in range(20):
        weights.add(slice(0, 40), torch.ones(40, BLOCK), torch.finfo(dtype).eps / 10)
    assert (x.double().mean() - 1.5) / torch.finfo(dtype).eps == pytest.approx(2, rel=0.05)
    assert torch.equal(torch.get_rng_state(), generator_state)

    before = x.clone()
    weights.add(slice(0, 40), torch.zeros(40, BLOCK), 1.0)
    assert torch.equal(x, before)
