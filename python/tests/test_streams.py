"""On a GPU, a call follows the caller's stream and never waits for it."""

import cudalane
import numpy as np
import pytest

# About half a second.
CYCLES = 10**9


def test_pytorch(torch):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x, words = (
            torch.zeros(512, 512, device="cuda"),
            torch.zeros(1 << 16, dtype=torch.int32, device="cuda"),
        )
        cudalane.matmul(x.add_(0), x), cudalane.ntt(words.add_(0), "babybear")
        torch.cuda._sleep(CYCLES)
        product, values = cudalane.matmul(x.add_(1), x), cudalane.ntt(words.add_(1), "babybear")
        assert not stream.query()
        assert (product == 512).all() and values[:2].tolist() == [1 << 16, 0]


def test_cupy(torch, cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros((512, 512), "f4")
        cudalane.matmul(x + 1, x)
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(CYCLES)
        y = x + 1
        product = cudalane.matmul(y, y)
        assert not stream.done
        assert (product == 512).all()


def test_jax(jax):
    x = jax.numpy.full((4096, 4096), 2.0**-12, "float32")
    for _ in range(8):
        x = cudalane.matmul(x * 2, x) / 2
    np.testing.assert_array_equal(np.asarray(x), np.float32(2.0**-12))


def test_bfloat16(torch):
    x = torch.randn(2, 4, 64, 64, device="cuda").bfloat16()
    exact = torch.nn.functional.scaled_dot_product_attention(*[x.double()] * 3)
    assert (cudalane.attention(x, x, x) - exact).norm() < 4e-3 * exact.norm()


def test_wrong_tensors(torch, cupy):
    x = torch.ones(2, 2, device="cuda")
    with pytest.raises(ValueError, match="b is on the CPU, but a is on GPU 0"):
        cudalane.matmul(x, x.cpu())
    with pytest.raises(TypeError, match="b is an array of cupy, but a is one of torch"):
        cudalane.matmul(x, cupy.ones((2, 2), "f4"))
    with pytest.raises(ValueError, match="a requires a gradient"):
        cudalane.matmul(x.clone().requires_grad_(), x)
    with pytest.raises(TypeError, match="a has no memory of its own"):
        torch.vmap(cudalane.matmul)(x, x)
    with pytest.raises(TypeError, match="a is being traced"):
        torch.jit.trace(lambda x: cudalane.matmul(x, x), x)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader(torch):
    x = torch.ones(64, 64, device="cuda")
    cudalane.matmul(x, x)

    def collate(_):
        with pytest.raises(RuntimeError):
            cudalane.matmul(x, x)
        return cudalane.matmul(*[torch.ones(64, 64)] * 2)

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    (batch,) = torch.utils.data.DataLoader([0], collate_fn=collate, **options)
    assert (batch == 64).all() and (cudalane.matmul(x, x) == 64).all()
