"""`cudalane.torch.enable()`: as accurate as PyTorch, forward and backward."""

import copy
import functools
import sys
import threading

import cudalane
import pytest

DEVICE = "cuda"


@pytest.fixture(autouse=True)
def plain_f32(torch):
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    cudalane.torch.stats(reset=True)
    yield
    cudalane.torch.disable()


def ours():
    return {name for name, places in cudalane.torch.stats().items() if "cudalane" in places}


def error(result, exact):
    return float((result.detach() - exact.detach()).norm() / exact.detach().norm())


def compare(torch, function, *arrays):
    """Holds the result and each gradient to twice PyTorch's error, and to its layout."""

    def run(dtype):
        leaves = [array.to(dtype).detach().requires_grad_() for array in arrays]
        out = function(*leaves)
        weights = torch.arange(out.numel(), device=DEVICE).sin().to(dtype).view(out.shape)
        return [out, *torch.autograd.grad(out, leaves, weights)]

    exact, theirs = run(torch.float64), run(torch.float32)
    with cudalane.torch.enable(always=True):
        found = run(torch.float32)
    for index, (one, peer, right) in enumerate(zip(found, theirs, exact, strict=True)):
        assert error(one, right) <= 2 * error(peer, right), index
        strides = zip(one.shape, one.stride(), peer.stride(), strict=True)
        assert all(size == 1 or a == b for size, a, b in strides), index


def randn(torch, *shapes):
    return [torch.randn(shape, device=DEVICE) for shape in shapes]


def test_products(torch):
    compare(torch, torch.nn.functional.linear, *randn(torch, (4, 200, 384), (300, 384), (300,)))
    compare(torch, torch.matmul, *randn(torch, (6, 200, 384), (6, 384, 130)))

    def scaled(c, a, b):
        return torch.baddbmm(c, a.mT, b, alpha=0.5, beta=-2)

    compare(torch, scaled, *randn(torch, (200, 1), (3, 300, 200), (3, 300, 140)))
    assert ours() == {"mm", "addmm", "bmm", "baddbmm"}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("w", "options"),
    [
        ((48, 64, 3, 3), {"padding": 1}),
        ((48, 32, 3, 2), {"padding": (2, 0), "dilation": (2, 1), "groups": 2}),
        ((48, 64, 3, 3), {"padding": 1, "stride": 2}),
        ((96, 64, 1, 1), {}),
        ((512, 64, 1, 1), {"stride": (2, 3)}),
        ((64, 1, 3, 3), {"padding": 3, "groups": 64}),
    ],
)
def test_convolutions(torch, w, options, channels_last):
    x, w, bias = randn(torch, (8, 64, 15, 14), w, w[:1])
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    compare(torch, lambda *arrays: torch.nn.functional.conv2d(*arrays, **options), x, w, bias)
    assert ours() == {"convolution", "convolution, backward"}


@pytest.mark.parametrize("masking", ["none", "causal", "boolean", "additive"])
@pytest.mark.parametrize("tokens", [128, 197])
def test_attention(torch, tokens, masking):
    seen = torch.rand(2, 1, tokens, tokens, device=DEVICE) > 0.3
    seen[0, 0, 5] = False

    def attend(q, k, v):
        mask = {"boolean": seen, "additive": seen.to(q.dtype)}.get(masking)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=masking == "causal"
        )

    compare(torch, attend, *randn(torch, *[(2, tokens, 4, 64)] * 3))
    assert ours() == {"attention", "attention, backward"}


@pytest.mark.parametrize("dimension", [32, 128, 192])
def test_sharp_attention(torch, dimension):
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, scale=0.3)
    compare(torch, attend, *randn(torch, *[(2, 4, 150, dimension)] * 3))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_backward_passes_in_16_bits(torch, dtype):
    """`enable` leaves these to PyTorch, so they are called directly."""
    from cudalane._native import attention, attention_backward, conv2d_backward
    from cudalane._pytorch import library_of

    def check(found, function, arrays, slopes):
        def gradients(dtype):
            leaves = [array.to(dtype).detach().requires_grad_() for array in arrays]
            return torch.autograd.grad(function(*leaves), leaves, slopes.to(dtype))

        peers = gradients(slopes.dtype), gradients(torch.float64)
        for one, peer, right in zip(found, *peers, strict=True):
            assert error(one, right) <= 2 * error(peer, right)

    functional, dtype, wanted = torch.nn.functional, getattr(torch, dtype), [True] * 3
    *qkv, slopes = (x.to(dtype) for x in randn(torch, *[(2, 4, 300, 128)] * 4))
    library, logs = library_of(slopes), torch.empty(2, 4, 300, device=DEVICE)
    saved = attention(library, qkv, False, None, None, None, logs), logs, slopes
    found = attention_backward(library, qkv, saved, (False, None, None), None, wanted)
    check(found, functional.scaled_dot_product_attention, qkv, slopes)
    for stride in (1, 2):
        shapes = (8, 32, 20, 20), (48, 32, 3, 3), (48,), (8, 48, 20 // stride, 20 // stride)
        x, w, bias, slopes = (x.to(dtype) for x in randn(torch, *shapes))
        steps = [[stride] * 2, [1, 1], [1, 1]]
        found = conv2d_backward(library, (x, w, slopes), steps, 1, False, wanted)
        check(found, lambda *all, steps=steps: torch.conv2d(*all, *steps), (x, w, bias), slopes)


def test_a_mask_with_a_gradient(torch):
    arrays = randn(torch, *[(2, 4, 64, 64)] * 4)
    compare(torch, torch.nn.functional.scaled_dot_product_attention, *arrays)
    stats = cudalane.torch.stats()["attention, backward"]
    assert stats == {"PyTorch: the mask has a gradient": 1}


def test_double_backward(torch):
    def forces(x, w, filters):
        energy = (torch.nn.functional.conv2d(x, filters, padding=1).tanh() @ w).tanh().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    x, w, filters = randn(torch, (4, 32, 24, 128), (128, 128), (32, 32, 3, 3))
    compare(torch, forces, x, w / 12, filters / 17)
    assert {"mm", "convolution", "convolution, backward"} <= ours()


def network(torch):
    nn = torch.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Conv2d(8, 128, 3, padding=1)
            self.mix = nn.Conv2d(128, 128, 1)
            self.qkv = nn.Linear(128, 384)

        def forward(self, x):
            x = self.mix(self.stem(x).tanh()).flatten(2).mT
            q, k, v = self.qkv(x).unflatten(2, (6, 64)).transpose(1, 2).chunk(3, 1)
            return nn.functional.scaled_dot_product_attention(q, k, v).square().sum((1, 2))

    return Network().to(DEVICE), torch.randn(4, 8, 10, 10, device=DEVICE)


def step(model, x):
    model.zero_grad()
    model(x).sum().backward()
    return next(model.parameters()).grad


def exact_step(model, x):
    return step(copy.deepcopy(model).double(), x.double())


def test_torch_compile(torch):
    model, x = network(torch)
    exact = exact_step(model, x)
    cudalane.torch.enable(always=True)
    assert error(step(torch.compile(model), x), exact) < 3e-6
    assert {"mm", "convolution", "attention"} <= ours()


def test_cuda_graph(torch):
    model, x = network(torch)
    other = torch.randn_like(x)
    exact, graph = exact_step(model, other), torch.cuda.CUDAGraph()
    cudalane.torch.enable(always=True)
    with torch.cuda.graph(graph, stream=warm_up(torch, lambda: step(model, x))):
        gradient = step(model, x)
    x.copy_(other)
    graph.replay()
    assert error(gradient, exact) < 3e-6
    assert {"mm", "convolution", "attention"} <= ours()


def warm_up(torch, work):
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        work()
    cudalane.torch.stats(reset=True)
    return stream


def test_autocast(torch):
    model, x = network(torch)
    with torch.autocast(DEVICE, torch.bfloat16):
        theirs = model(x)
        with cudalane.torch.enable(always=True):
            assert torch.equal(model(x), theirs)
    assert cudalane.torch.stats()["convolution"] == {"PyTorch: not float32": 2}


def test_distributed_data_parallel(torch, tmp_path):
    model, x = network(torch)
    exact = exact_step(model, x)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        with cudalane.torch.enable(always=True):
            assert error(step(torch.nn.parallel.DistributedDataParallel(model), x), exact) < 3e-6
    finally:
        torch.distributed.destroy_process_group()
    assert "mm" in ours()


def test_where_calls_go(torch):
    large, small = randn(torch, (2048, 2048), (8, 8))
    with cudalane.torch.enable():
        large @ large, small @ small, large.double() @ large.double()
        with cudalane.torch.enable(always=True):
            small @ small
        small @ small
        torch.backends.cuda.matmul.allow_tf32 = True
        large @ large
    large @ large
    reasons = {"too small to gain": 2, "not float32": 1, "TF32 is allowed": 1}
    expected = {"cudalane": 2} | {f"PyTorch: {reason}": count for reason, count in reasons.items()}
    assert cudalane.torch.stats() == {"mm": expected}


def test_small_calls_stay_out_of_python(torch):
    (small,), called = randn(torch, (8, 8)), []
    cudalane.torch.enable()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame))
    torch.mm(small, small)
    sys.setprofile(None)
    assert not called
    assert cudalane.torch.stats() == {"mm": {"PyTorch: too small to gain": 1}}


def test_without_a_compiler(torch, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "/missing")
    monkeypatch.setenv("CUDALANE_CACHE", str(tmp_path))
    monkeypatch.setattr(cudalane.torch._gate, "library", cudalane.torch._gate.library.__wrapped__)
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    cudalane.torch.disable()
    with pytest.warns(UserWarning, match="/missing"):
        test_where_calls_go(torch)


def test_errors_stay_those_of_pytorch(torch):
    a, images = randn(torch, (4, 5), (1, 3, 8, 8))
    cudalane.torch.enable(always=True)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        a @ a
    with pytest.raises(RuntimeError, match="channels"):
        torch.nn.functional.conv2d(images, images[:, :2])
    with pytest.raises(RuntimeError, match="bias"):
        torch.nn.functional.conv2d(images, images, a[:1, :1])
    assert not ours()


def test_an_out_that_overlaps_the_bias(torch):
    a, out = randn(torch, (64, 64), (64, 64))
    cudalane.torch.enable(always=True)
    torch.addmm(out[0], a, a, out=out)
    exact = out.double() + a.double() @ a.double()
    assert error(torch.addmm(out, a, a, out=out), exact) < 1e-6
    expected = {"cudalane": 1, "PyTorch: out shares memory with an input": 1}
    assert cudalane.torch.stats()["addmm"] == expected


def test_blocks_that_overlap(torch):
    (a,) = randn(torch, (8, 8))
    first, second = (cudalane.torch.enable(always=True) for _ in range(2))
    first.__exit__(None, None, None)
    a @ a
    second.__exit__(None, None, None)
    a @ a
    assert cudalane.torch.stats() == {"mm": {"cudalane": 1}}


def test_switching_beside_other_threads(torch):
    a, stop, results = torch.ones(64, 64, device=DEVICE), threading.Event(), []

    def work():
        while not stop.is_set():
            results.append(float((a @ a)[0, 0] + (a.double() @ a.double())[0, 0]))

    threads = [threading.Thread(target=work) for _ in range(3)]
    with cudalane.torch.enable():
        for thread in threads:
            thread.start()
    for _ in range(200):
        with cudalane.torch.enable(always=True):
            a @ a
    stop.set()
    for thread in threads:
        thread.join()
    assert set(results) == {128}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript(torch):
    x, w = randn(torch, (2, 8, 9, 9), (8, 8, 3, 3))
    traced = torch.jit.trace(lambda x: torch.conv2d(x, w), x)
    cudalane.torch.enable(always=True)
    assert error(traced(x), torch.conv2d(x.double(), w.double())) < 1e-6
    assert ours() == {"convolution"}


def test_workspace_is_from_pytorch(torch):
    a, out = randn(torch, (4096, 4096), (4096, 4096))
    cudalane.torch.enable()
    torch.cuda.empty_cache()
    total, held = torch.cuda.mem_get_info()[1], torch.cuda.memory_allocated()
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.mm(a, a, out=out)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.mm(a, a, out=out)
    assert torch.cuda.memory_allocated() == held
    assert error(out, a.double() @ a.double()) < 1e-6
