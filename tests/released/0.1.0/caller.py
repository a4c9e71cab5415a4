"""A program written against kgen 0.1.0."""

import pickle
from pathlib import Path

import numpy as np

import kgen

spec = Path(__file__).parent / "specs/called.kgen"
kernels = kgen.load(path=spec)
assert list(kernels) == list(kgen.load(str(spec))) == list(kgen.loads(text=spec.read_text()))
assert list(kernels) == ["affine", "slide", "largest"]
affine = kernels["affine"]
assert isinstance(affine, kgen.Kernel) and affine.name == "affine" and callable(affine.torch_op)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 11


x, w = counting(3, 7), counting(5, 7)
assert (affine(x, w) == 2 * x @ w.T).all()
assert (pickle.loads(pickle.dumps(affine))(x, w) == 2 * x @ w.T).all()
assert affine(x, w, ld=8).strides == (32, 4)
y = np.zeros((3, 8), np.float32)[:, :5]
assert affine(w=w, x=x, alpha=0.5, y=y) is y and (y == 0.5 * x @ w.T).all()

image, taps = counting(1, 9, 2), counting(3, 3, 2)
padded = np.pad(image, ((0, 0), (0, 2), (0, 0)))
expected = [(padded[0, start : start + 3] * taps).sum((1, 2)) for start in range(0, 9, 2)]
assert (kernels["slide"](image, taps, stride=2, pad=((0, 2),))[0] == expected).all()

value, place = kernels["largest"](rows := counting(3, 5))
assert (value == rows.max(1)).all() and (place == rows.argmax(1)).all() and place.dtype == np.int32


def refuses(call, *kinds):
    try:
        call()
    except kgen.Error as error:
        return all(isinstance(error, kind) for kind in kinds)
    return False


assert refuses(lambda: affine(x, counting(5, 6)))
assert refuses(lambda: kernels["absent"], KeyError)
assert refuses(lambda: kgen.loads("kernel {"))
