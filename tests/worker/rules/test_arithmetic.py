import logging

import pytest
import torch
import torch._inductor.exc

from gossipjob.rules.arithmetic import Arithmetic
from gossipjob.rules.codec import BLOCK, Code
from gossipjob.rules.weights import Weights

BLOCKS = 4400  # more than two buckets on a CPU
EXCHANGES = [(0, BLOCKS, 2, 2), (0, 2049, 1, 1), (2049, BLOCKS, 1, 2), (0, BLOCKS, 2, 1), (0, 99, 8, 8)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def mix_with_a_plain_peer(device, fused=False, **options):
    """Returns both ends' weights, after checking that their references are the same to the last bit."""
    torch.manual_seed(0)
    x = [torch.randn(BLOCKS * BLOCK - 9).to(place) for place in (device, "cpu")]
    ends = [Arithmetic(Weights(x[0].tensor_split(7)), **options), Arithmetic(Weights([x[1]]))]
    if fused:
        ends[0].fuse(most_bits=2, always=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for start, stop, *widths in EXCHANGES:
            codes = [end.encode(0, start, stop, bits) for end, bits in zip(ends, widths, strict=True)]
            for end, own, peer in zip(ends, codes, reversed(codes), strict=True):
                end.average(0, start, own, Code(peer.data.to(end.weights.device), peer.bits), 0.5)
    x = [each.cpu() for each in x]
    assert torch.equal(*(torch.cat([each.cpu() for each in end._references[0].values()]) for end in ends))
    return x


@pytest.mark.parametrize("device", DEVICES)
def test_hosted_references_change_nothing(device):
    torch.testing.assert_close(
        mix_with_a_plain_peer(device, hosted=True), mix_with_a_plain_peer(device), atol=0, rtol=0
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_fused_end_mixes_with_a_plain_one_and_compiles_nothing_in_mid_job(device, caplog):
    torch.compiler.reset()
    with torch._dynamo.error_on_graph_break(True):
        fused = mix_with_a_plain_peer(device, fused=True)
    plain = mix_with_a_plain_peer(device)
    assert "not fused" not in caplog.text
    torch.testing.assert_close(sum(fused), sum(plain), atol=1e-5, rtol=0)
    torch.testing.assert_close(torch.dist(*fused), torch.dist(*plain), atol=0, rtol=0.01)


def test_mixing_goes_on_where_there_is_no_compiler(caplog, monkeypatch, tmp_path):
    torch.compiler.reset()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("gossipjob"), "propagate", True)
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "absent"),)}):
        unfused = mix_with_a_plain_peer("cpu", fused=True)
    assert "not fused" in caplog.text
    torch.testing.assert_close(unfused, mix_with_a_plain_peer("cpu"), atol=0, rtol=0)


def test_mixing_goes_on_where_there_is_no_triton(monkeypatch):
    def lacking(*_):
        raise torch._inductor.exc.TritonMissing(None)

    monkeypatch.setattr(torch, "compile", lambda *_, **__: lacking)
    torch.testing.assert_close(mix_with_a_plain_peer("cpu", fused=True), mix_with_a_plain_peer("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("crowded", [False, True])
def test_references_move_to_the_host_when_the_gpu_lacks_room(crowded):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    x = torch.randn(2**26, device="cuda")
    free, total = torch.cuda.mem_get_info()
    if crowded:  # a peak of the script's, which has passed
        torch.empty(free - total // 20, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
    before, arithmetic = torch.cuda.memory_allocated(), Arithmetic(Weights([x]))
    codes = [arithmetic.encode(edge, 0, arithmetic.weights.blocks, 2) for edge in range(3)]
    grown = (torch.cuda.memory_allocated() - before) / len(x)
    assert len(codes) == 3
    assert grown < 2 if crowded else 12 < grown < 14
