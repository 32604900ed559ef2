"""PyTorch's own samples and checks, for each operation that we take over."""

import cudalane
import pytest

DEVICE = "cuda"
OPERATIONS = {
    "mm": "mm",
    "addmm": "addmm",
    "bmm": "bmm",
    "baddbmm": "baddbmm",
    "matmul": "bmm",
    "nn.functional.linear": "addmm",
    "nn.functional.conv2d": "convolution",
    "nn.functional.scaled_dot_product_attention": "attention",
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_samples(torch, name):
    database = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
    operation = next(one for one in database if one.name == name)

    def run(sample):
        out = operation(sample.input, *sample.args, **sample.kwargs)
        leaves = [x for x in (sample.input, *sample.args) if getattr(x, "requires_grad", False)]
        weights = torch.arange(out.numel(), device=DEVICE).sin().view(out.shape)
        return [out, *torch.autograd.grad(out, leaves, weights)]

    cudalane.torch.stats(reset=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for sample in operation.sample_inputs(DEVICE, torch.float32, requires_grad=True):
            theirs = run(sample)
            with cudalane.torch.enable(always=True):
                found = run(sample)
            for one, peer in zip(found, theirs, strict=True):
                largest = float(peer.detach().abs().max()) if peer.numel() else 0
                torch.testing.assert_close(one, peer, rtol=0, atol=1e-4 * max(largest, 1))
    assert "cudalane" in cudalane.torch.stats()[OPERATIONS[name]]


def test_opcheck(torch):
    def randn(*shape):
        return torch.randn(shape, device=DEVICE, requires_grad=True)

    aten, layer = torch.ops.aten, ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    cudalane.torch.stats(reset=True)
    with cudalane.torch.enable(always=True):
        for operation, arguments in [
            (aten.mm, (randn(9, 20), randn(20, 7))),
            (aten.addmm, (randn(7), randn(9, 20), randn(20, 7))),
            (aten.bmm, (randn(2, 9, 20), randn(2, 20, 7))),
            (aten.baddbmm, (randn(9, 7), randn(2, 9, 20), randn(2, 20, 7))),
            (aten.convolution, (randn(2, 4, 9, 9), randn(6, 4, 3, 3), randn(6), *layer)),
        ]:
            torch.library.opcheck(operation.default, arguments)
    assert all(
        "cudalane" in cudalane.torch.stats()[name] for name in ("mm", "baddbmm", "convolution")
    )
