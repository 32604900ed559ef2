"""Arrays as NumPy's users have them, bad arguments, threads and forks."""

import multiprocessing
import subprocess
import sys
import threading
import time
import tracemalloc

import cudalane
import numpy as np
import pytest

X = np.arange(36, dtype=np.float32).reshape(6, 6)


class Bare:
    """It has DLPack and nothing else."""

    def __dlpack__(self, **options):
        return X.__dlpack__(**options)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


def in_records(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = x
    return records["value"]


@pytest.mark.parametrize(
    "x",
    [
        np.asfortranarray(X),
        X[::-1, ::-1].copy()[::-1, ::-1],
        X.astype(">f4"),
        np.frombuffer(X.tobytes(), np.float32).reshape(6, 6),
        np.frombuffer(b"?" + X.tobytes(), np.float32, offset=1).reshape(6, 6),
        in_records(X),
        Bare(),
    ],
)
def test_any_storage_gives_the_same_result(x):
    np.testing.assert_array_equal(cudalane.matmul(x, x), X @ X, strict=True)


def test_broadcast_and_overlapping_rows():
    for x in (
        np.broadcast_to(X[0], (6, 6)),
        np.lib.stride_tricks.sliding_window_view(X.ravel()[:11], 6),
    ):
        np.testing.assert_array_equal(cudalane.matmul(x, x), x @ x)


def test_usable_strides_take_no_copy():
    whole = np.ones((4, 512, 512), np.float32)
    images, filters = (
        whole.reshape(1, 512, 512, 4).transpose(0, 3, 1, 2),
        np.ones((1, 4, 1, 1), np.float32),
    )
    tracemalloc.start()
    cudalane.matmul(whole[:, 1:, 1:].swapaxes(1, 2), whole[0, 1:, :1])
    cudalane.attention(whole[:, :1, :64], whole[:, ::2, 64:128], whole[:, ::2, :256])
    cudalane.conv2d(images, filters, stride=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < whole.nbytes / 32


IMAGES, WORDS = np.ones((1, 4, 5, 5), np.float32), np.ones(8, np.uint32)


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (TypeError, "a is of the type list", lambda: cudalane.matmul([[1.0]], X)),
        (TypeError, "a is float64", lambda: cudalane.matmul(X.astype(float), X.astype(float))),
        (TypeError, "b is float16, but a is float32", lambda: cudalane.matmul(X, X.astype("f2"))),
        (TypeError, "b is object", lambda: cudalane.matmul(X, X.astype(object))),
        (ValueError, r"\(6, 6\) and b of shape \(5, 6\)", lambda: cudalane.matmul(X, X[1:])),
        (ValueError, "must each have an axis", lambda: cudalane.matmul(np.array(1, "f4"), X)),
        (ValueError, "do not broadcast", lambda: cudalane.matmul(IMAGES[0], IMAGES[0, 1:])),
        (ValueError, "the same 2, 3 or 4", lambda: cudalane.attention(X, X[None], X[None])),
        (ValueError, "q of shape .* and k", lambda: cudalane.attention(X, X[:, 1:], X)),
        (ValueError, "k of shape .* and v", lambda: cudalane.attention(X, X, X[1:])),
        (ValueError, "heads", lambda: cudalane.attention(IMAGES, IMAGES[:, 1:], IMAGES[:, 1:])),
        (ValueError, "scale", lambda: cudalane.attention(X, X, X, scale=np.inf)),
        (ValueError, "mask of shape", lambda: cudalane.attention(X, X, X, mask=X[1:] > 0)),
        (TypeError, "mask is int32", lambda: cudalane.attention(X, X, X, mask=X.astype("i4"))),
        (ValueError, "x of shape .* axes", lambda: cudalane.conv2d(X, IMAGES)),
        (ValueError, "has 4 channels", lambda: cudalane.conv2d(IMAGES, IMAGES[:, 1:])),
        (ValueError, "stride", lambda: cudalane.conv2d(IMAGES, IMAGES, stride=0)),
        (ValueError, "padding is -1", lambda: cudalane.conv2d(IMAGES, IMAGES, padding=-1)),
        (ValueError, "dilation", lambda: cudalane.conv2d(IMAGES, IMAGES, dilation=(1, 1, 1))),
        (TypeError, "padding", lambda: cudalane.conv2d(IMAGES, IMAGES, padding="same")),
        (ValueError, "mersenne", lambda: cudalane.ntt(WORDS, "mersenne")),
        (TypeError, "x is uint32, but goldilocks", lambda: cudalane.ntt(WORDS, "goldilocks")),
        (ValueError, "n, 4", lambda: cudalane.ntt(WORDS.astype("u8"), "bn254")),
        (ValueError, "power of two", lambda: cudalane.ntt(WORDS[:6], "babybear")),
        (ValueError, "element 0 of x is outside", lambda: cudalane.ntt(WORDS << 31, "babybear")),
    ],
)
def test_errors_name_the_cause(error, words, call):
    with pytest.raises(error, match=words):
        call()


def test_work_goes_on_after_out_of_memory():
    column = np.broadcast_to(np.float32(1), (1 << 24, 1))
    with pytest.raises(MemoryError):
        cudalane.matmul(column, column.T)
    np.testing.assert_array_equal(cudalane.matmul(X, X), X @ X)


def test_arrays_are_let_go():
    x = X.copy()
    before = sys.getrefcount(x)
    cudalane.matmul(x, x)
    assert sys.getrefcount(x) == before


def test_other_threads_run_meanwhile():
    """With switches this rare, the other thread runs only if the call itself releases the GIL."""
    x, is_inside, seen = np.ones((1024, 1024), np.float32), [False], []
    start = threading.Event()
    other = threading.Thread(target=lambda: (start.wait(), seen.append(is_inside[0])))
    other.start()
    time.sleep(0.05)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        is_inside[0] = True
        start.set()
        for _ in range(20):
            if not seen:
                cudalane.matmul(x, x)
        is_inside[0] = False
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert seen == [True]


def square(x):
    return cudalane.matmul(x, x)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works():
    x = np.ones((300, 300), np.float32)
    expected = square(x)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(square, (x,)).get(60), expected)


def test_pytorch_is_not_imported():
    code = "import cudalane, sys; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
