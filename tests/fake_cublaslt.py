"""cuBLASLt as cublasLt.h describes it, on host memory: it sees only descriptors and pointers."""

import ctypes

import torch

TYPES = {0: torch.float32, 1: torch.float64, 2: torch.float16, 14: torch.bfloat16}
NOT_SUPPORTED = 15


def memory(pointer, dtype, shape, strides):
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    content = (ctypes.c_char * (span * dtype.itemsize)).from_address(pointer.value)
    return torch.frombuffer(content, dtype=dtype).as_strided(shape, strides)


class FakeCublasLt:
    """It suggests the algorithms 0, 1 and 2, and refuses to launch those in `refused`."""

    def __init__(self):
        self.objects, self.launched, self.workspaces, self.refused = [None], [], set(), {0}

    def _create(self, made, *arguments):
        made._obj.value = len(self.objects)
        self.objects.append({"arguments": [getattr(x, "value", x) for x in arguments]})

    def _set(self, owner, attribute, value, size):
        self.objects[owner.value][attribute] = value._obj.value

    cublasLtCreate = cublasLtMatmulDescCreate = cublasLtMatrixLayoutCreate = cublasLtMatmulPreferenceCreate = _create
    cublasLtMatmulDescSetAttribute = cublasLtMatrixLayoutSetAttribute = cublasLtMatmulPreferenceSetAttribute = _set

    def cublasLtGetStatusName(self, status):
        return {NOT_SUPPORTED: b"CUBLAS_STATUS_NOT_SUPPORTED"}[status]

    def cublasLtMatmulAlgoGetHeuristic(self, handle, description, a, b, c, d, preference, wanted, results, count):
        self.workspaces.add(self.objects[preference.value][1])
        count._obj.value = min(wanted, 3)
        for index in range(count._obj.value):
            results[index].algo[0] = index

    def _matrices(self, pointer, layout):
        layout = self.objects[layout.value]
        dtype, rows, columns, leading = layout["arguments"]
        assert leading >= rows
        return memory(pointer, TYPES[dtype], (layout.get(5, 1), rows, columns), (layout.get(6, 0), 1, leading))

    def cublasLtMatmul(
        self, handle, description, alpha, a, of_a, b, of_b, beta, c, of_c, d, of_d, algo, _, size, stream
    ):
        if algo._obj[0] in self.refused:
            return NOT_SUPPORTED
        self.launched.append(algo._obj[0])
        self.workspaces.add(size.value)
        description = self.objects[description.value]
        a, b, c, d = map(self._matrices, (a, b, c, d), (of_a, of_b, of_c, of_d))
        assert ctypes.sizeof(alpha._obj) == TYPES[description["arguments"][1]].itemsize == max(4, a.itemsize)
        result = alpha._obj.value * (a.mT if description[3] else a).double() @ (b.mT if description[4] else b).double()
        assert result.shape == d.shape
        if beta._obj.value:
            result += beta._obj.value * c
        epilogue = description[7]
        assert epilogue in (1, 2, 4, 6, 32, 36)
        if epilogue & 4:
            result += memory(ctypes.c_void_p(description[8]), d.dtype, (d.shape[1], 1), (1, 0))
        result = result.relu() if epilogue & 2 else result
        d.copy_(torch.nn.functional.gelu(result, approximate="tanh") if epilogue & 32 else result)
        return 0
