"""The array functions against plain f64 and big-integer references, on each kind of array."""

import cudalane
import numpy as np
import pytest


def gaussian(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape) + len(shape)).standard_normal(shape).astype(dtype)


def check(kind, result, like, exact, limit=1e-6):
    assert type(result) is type(like) and result.dtype == like.dtype
    assert result.device == like.device
    found = kind.get(result)
    assert found.shape == exact.shape
    assert np.linalg.norm(found - exact) <= limit * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((300, 200), (200, 260)),
        ((70,), (70, 5)),
        ((5, 70), (70,)),
        ((70,), (70,)),
        ((9,), (2, 3, 9, 4)),
        ((2, 3, 4, 9), (9,)),
        ((2, 3, 17, 9), (9, 4)),
        ((17, 9), (3, 9, 4)),
        ((2, 1, 5, 9), (3, 9, 4)),
        ((4, 1, 1), (4, 1, 3)),
        ((3, 0), (0, 4)),
        ((0, 3, 2), (2, 4)),
    ],
)
def test_matmul(kind, left, right):
    a, b = gaussian(*left), gaussian(*right) + 1
    given = kind.put(a)
    check(kind, cudalane.matmul(given, kind.put(b)), given, np.asarray(a.astype(float) @ b))


def test_matmul_in_float16(kind):
    a, b = gaussian(65, 300, dtype=np.float16), gaussian(300, 40, dtype=np.float16)
    given = kind.put(a)
    check(kind, cudalane.matmul(given, kind.put(b)), given, a.astype(float) @ b, 5e-4)


VIEWS = {
    "transposed": lambda x: x.swapaxes(-1, -2),
    "cropped": lambda x: x[1:, :, 3:19, 5:21],
    "every other column": lambda x: x[:, :, ::2, ::2],
    "batches exchanged": lambda x: x.swapaxes(0, 1),
    "heads inside rows": lambda x: x.reshape(3, 24, 2, 24).swapaxes(1, 2),
    "channels last": lambda x: x.reshape(3, 24, 24, 2).swapaxes(2, 3).swapaxes(1, 2),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(kind, view):
    whole = gaussian(3, 2, 24, 24)
    x, given = VIEWS[view](whole).astype(float), VIEWS[view](kind.put(whole))
    check(kind, cudalane.matmul(given, given), given, x @ x)
    check(kind, cudalane.attention(given, given, given), given, attend(x, x, x))
    w = gaussian(4, x.shape[1], 3, 3)
    check(kind, cudalane.conv2d(given, kind.put(w)), given, convolve(x, w))


def attend(q, k, v, causal=False, scale=None, mask=None):
    if q.ndim > 2:
        k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.astype(float) @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
    weights = np.exp(scores)
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


@pytest.mark.parametrize(
    ("q", "k", "options"),
    [
        ((2, 4, 70, 32), (2, 4, 90, 32), {}),
        ((2, 4, 70, 32), (2, 2, 90, 32), {"causal": True, "scale": 0.1}),
        ((3, 20, 7), (1, 9, 7), {"causal": True}),
        ((20, 1), (9, 1), {}),
        ((2, 2, 30, 16), (2, 2, 40, 16), {"mask": gaussian(2, 1, 1, 40) > 0}),
        ((2, 2, 30, 16), (2, 2, 40, 16), {"mask": gaussian(30, 1) > 0}),
        ((2, 2, 30, 16), (2, 2, 40, 16), {"mask": gaussian(2, 30, 40), "causal": True}),
        ((1, 2, 3, 4), (1, 2, 0, 4), {}),
        ((0, 2, 3, 4), (0, 2, 5, 4), {}),
    ],
)
def test_attention(kind, q, k, options):
    arrays = gaussian(*q), gaussian(*k), gaussian(*k[:-1], 24)
    given = [kind.put(array) for array in arrays]
    moved = {key: kind.put(value) if key == "mask" else value for key, value in options.items()}
    check(kind, cudalane.attention(*given, **moved), given[0], attend(*arrays, **options))


def convolve(x, w, stride=1, padding=0, dilation=1, groups=1):
    stride, padding, dilation = (np.broadcast_to(pair, 2) for pair in (stride, padding, dilation))
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *((zeros, zeros) for zeros in padding)])
    span = (np.array(w.shape[2:]) - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, span, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    parts = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *part) for part in parts], 1)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 32, 20, 20), (64, 32, 3, 3), {"padding": 1}),
        ((2, 6, 17, 13), (4, 3, 3, 2), {"stride": (2, 1), "padding": (0, 3), "groups": 2}),
        ((1, 5, 12, 12), (5, 1, 3, 3), {"dilation": 2, "groups": 5}),
        ((0, 3, 5, 5), (2, 3, 1, 1), {}),
    ],
)
def test_conv2d(kind, x, w, options):
    x, w = gaussian(*x), gaussian(*w)
    given = kind.put(x)
    check(kind, cudalane.conv2d(given, kind.put(w), **options), given, convolve(x, w, **options))


# The modulus, the generator, the word, and the limbs.
FIELDS = {
    "babybear": (2**31 - 2**27 + 1, 31, np.uint32, ()),
    "koalabear": (2**31 - 2**24 + 1, 3, np.int32, ()),
    "goldilocks": (2**64 - 2**32 + 1, 7, np.uint64, ()),
    "bn254": (
        0x30644E72E131A029B85045B68181585D2833E84879B9709143E1F593F0000001,
        5,
        np.uint64,
        (4,),
    ),
    "bls12-381": (
        0x73EDA753299D7D483339D80809A1D80553BDA402FFFE5BFEFFFFFFFF00000001,
        7,
        np.uint64,
        (4,),
    ),
}


@pytest.mark.parametrize("field", FIELDS)
def test_ntt(kind, field):
    (p, generator, word, limbs), n = FIELDS[field], 16
    size = np.dtype(word).itemsize * int(np.prod(limbs))

    def pack(rows):
        data = b"".join(value.to_bytes(size, "little") for row in rows for value in row)
        return np.frombuffer(data, word).reshape(3, n, *limbs).copy()

    rows = [[pow(1000 * row + j + 2, 99, p) for j in range(n)] for row in range(3)]
    root = pow(generator, (p - 1) // n, p)
    exact = [
        [sum(c * pow(root, j * k, p) for j, c in enumerate(row)) % p for k in range(n)]
        for row in rows
    ]
    values = cudalane.ntt(kind.put(pack(rows)), field)
    np.testing.assert_array_equal(kind.get(values), pack(exact), strict=True)
    np.testing.assert_array_equal(kind.get(cudalane.ntt(values, field, inverse=True)), pack(rows))
    np.testing.assert_array_equal(
        kind.get(cudalane.ntt(values[1], field, inverse=True)), pack(rows)[1]
    )
