"""What every driver must make of a float that no integer holds."""

import numpy as np

from tests.support import Case


def test_a_nan_becomes_zero_and_an_infinity_saturates(each_device):
    case = Case()
    for count in (3, 48):
        x = case.input(np.resize(np.float32([np.nan, np.inf, -np.inf]), count))
        for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"):
            limits = np.iinfo(dtype)
            wanted = np.resize(np.array([0, limits.max, limits.min], dtype), count)
            case.expect(x.astype(dtype), wanted, 0)
    case.check(device=each_device)
