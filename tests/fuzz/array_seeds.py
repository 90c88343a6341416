"""Seeds for the array readers: a small file of each type and layout, and the cases' own data."""

import io
import zipfile
from unittest import mock

import ml_dtypes
import numpy as np
from onnx import OptionalProto, SequenceProto, helper, numpy_helper

from support import CASES

CODES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
UNNAMED = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint4"]
NUMBERS = np.arange(6).reshape(2, 3)


def arrays():
    return [NUMBERS.astype(code) for code in [*CODES, "U2"]] + [
        NUMBERS.astype(getattr(ml_dtypes, name)) for name in UNNAMED
    ]


def saved(save, *arguments, **named):
    stream = io.BytesIO()
    save(stream, *arguments, **named)
    return stream.getvalue()


def npy():
    swapped = [np.asfortranarray(NUMBERS.astype(f">{code}")) for code in [*CODES, "U2", "S2"]]
    odd = [np.float32(1), np.zeros((3, 0, 2)), np.array(["naïve", "日本語", "🙂"])]
    for array in arrays() + swapped + odd:
        yield saved(np.save, array)
    for version in (2, 3):
        yield saved(np.lib.format.write_array, NUMBERS, (version, 0))


def npz():
    for save in (np.savez, np.savez_compressed):
        for array in arrays()[::4]:
            yield saved(save, x=array)
        yield saved(save, NUMBERS, NUMBERS.T)
        yield saved(save, **{"y/0": NUMBERS, "y/1": NUMBERS[0], "other": NUMBERS})
        with mock.patch.object(zipfile, "ZIP64_LIMIT", 10):
            yield saved(save, a=NUMBERS, b=NUMBERS)
    yield saved(np.savez)


def pb():
    tensors = []
    for array in arrays():
        raw = numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array)
        tensors += [raw, helper.make_tensor("x", raw.data_type, raw.dims, array.flatten())]
    sequence = helper.make_sequence("y", SequenceProto.TENSOR, tensors[20:23])
    values = numpy_helper.from_array(np.float32([1, 2]), "s")
    sparse = [
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
        for indices in ([1, 4], [[0, 1], [1, 1]])
    ]
    for proto in [
        *tensors,
        sequence,
        helper.make_sequence("y", SequenceProto.SPARSE_TENSOR, sparse),
        helper.make_optional("a", OptionalProto.TENSOR, tensors[0]),
        helper.make_optional("b", OptionalProto.SEQUENCE, sequence),
        helper.make_optional("a", OptionalProto.UNDEFINED, None),
    ]:
        yield proto.SerializeToString()
    yield from (path.read_bytes() for path in CASES.rglob("*.pb") if path.stat().st_size < 200)
