import hashlib
import threading
from itertools import permutations

import numpy as np
import pytest
from scipy import ndimage

from common.datasets.edges import _dilate_in_plane
from common.datasets.loading import compute_fingerprint
from common.io import arrays, parallel


@pytest.mark.parametrize("axes", list(permutations(range(3))))
def test_a_copy_in_c_order_has_the_same_values(axes, monkeypatch):
    monkeypatch.setattr(arrays, "LARGE_VOXELS", 1)
    array = np.arange(60, dtype=">i2").reshape(3, 4, 5).transpose(axes)[::-1]
    copy = arrays.copy_to_c_order(array, np.float32)
    assert (copy.flags.c_contiguous, copy.dtype, copy.tolist()) == (True, np.float32, array.tolist())


@pytest.mark.parametrize("extra_value", [7, 0.5, 40000, -1e30])
def test_the_fingerprint_hashes_the_sorted_scaled_values_and_leaves_the_image_unchanged(extra_value):
    values = [3, -1000, extra_value, 3, 32767, -32768]
    array = np.array(values, np.float32).reshape(2, 3).T
    shifted = np.array(sorted(values), np.float32) - np.float32(min(values))
    assert compute_fingerprint(array) == hashlib.sha256((shifted / shifted[-1]).tobytes()).hexdigest()
    assert array[0, 0] == 3


def test_bounding_box_and_dilation_match_scipy():
    mask = np.pad(np.random.default_rng(0).random((9, 8, 3)) < 0.05, ((0, 6), (4, 1), (2, 2)))
    assert arrays.find_bounding_box(mask) == ndimage.find_objects(mask.view(np.uint8))[0]
    assert np.array_equal(_dilate_in_plane(mask, 2), ndimage.binary_dilation(mask, np.ones((3, 3, 1)), 2))


def test_threads_keep_the_order_and_do_not_run_ahead():
    started, barrier = [], threading.Barrier(2, timeout=30)

    def negate_number(number):
        started.append(number)
        if number < 2:
            barrier.wait()
        return -number

    results = parallel.map_in_threads(negate_number, range(9), 2)
    assert (next(results), sorted(started)) == (0, [0, 1])
    assert list(results) == [-number for number in range(1, 9)]


@pytest.mark.parametrize(("cases_in_memory", "processes", "expected"), [(100, 1, 4), (3, 1, 3), (0.5, 1, 1), (4, 2, 2)])
def test_large_cases_get_fewer_threads(tmp_path, monkeypatch, cases_in_memory, processes, expected):
    (tmp_path / "scan.mhd").write_text("a header")
    (tmp_path / "scan.raw").write_bytes(bytes(1000))
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 8)
    monkeypatch.setattr(
        parallel, "get_memory_limit", lambda: int(cases_in_memory * 1000 * parallel.BYTES_PER_STORED_BYTE)
    )
    assert parallel.choose_thread_count([[tmp_path / "scan.mhd"], [tmp_path / "absent.nii"]], processes) == expected
