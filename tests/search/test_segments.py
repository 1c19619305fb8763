from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("faiss")

from dbnet_mm.search.report import short_names  # noqa: E402
from dbnet_mm.search.segments import Encoding, Segment, write_segment  # noqa: E402


@pytest.mark.parametrize("name", ["float16", "int8"])
def test_products_survive_a_loud_channel_and_a_common_offset(name):
    rng, encoding = np.random.default_rng(0), Encoding(name, 1290)
    features, weights = rng.normal(0.5, 0.7, (500, 1290)), rng.normal(0, 0.04, (1, 1290))
    features[:, 512] *= 20
    vectors, query = encoding.to_stored(features), encoding.to_stored(weights)[0]
    np.testing.assert_allclose(encoding.from_stored(vectors), features, atol=1e-4)
    rung = encoding.rung_for(vectors)
    write_segment(Path("a"), vectors, rung)
    segment = Segment.read(Path("a"), rung)
    products, rows = segment.best_rows(query, 999)
    errors = products - (features @ weights[0])[rows]
    assert sorted(rows) == list(range(500)) and errors.std() < (0.03 if name == "int8" else 1e-3)
    assert Path("a").stat().st_size < 500 * encoding.row_bytes + 200

    write_segment(Path("b"), segment.rows(0, 500), rung)
    assert Path("b").read_bytes() == Path("a").read_bytes()


def test_the_rotation_is_part_of_the_format():
    stored = Encoding("int8", 3).to_stored(np.array([[1, 2, 4]]))
    # The signs begin +, -, -, and 16 channels are stored.
    second = np.cos(np.pi * np.array([1, 3, 5]) / 32) @ [1, -2, -4] / 8**0.5
    np.testing.assert_allclose(stored[0, :2], [-5 / 4, second], atol=1e-5)


def test_names_are_as_short_as_tells_them_apart():
    paths = "/p/2023/IMG_1.jpg", "/p/2024/IMG_1.jpg", "/p/2024/IMG_2.jpg", "/q/2023/IMG_1.jpg"
    expected = ["p/2023/IMG_1.jpg", "2024/IMG_1.jpg", "IMG_2.jpg", "q/2023/IMG_1.jpg"]
    assert short_names(paths) == expected
