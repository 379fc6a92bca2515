import hashlib
import os
import random

import pytest

from onnxd.fleet import files
from onnxd.fleet.protocol import CHUNK_BYTES


@pytest.mark.parametrize("seed", range(5))
def test_chunks_are_bounded_and_cover_every_byte_in_order(seed):
    rng = random.Random(seed)
    choices = [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, rng.randrange(5 * CHUNK_BYTES), 2_500_000_000]
    sizes, reached = {str(n): rng.choice(choices) for n in range(12)}, {}
    for chunk in files.chunks(sizes):
        assert chunk and sum(length for _, _, length in chunk) <= CHUNK_BYTES
        for name, offset, length in chunk:
            assert offset == reached.get(name, 0)
            reached[name] = offset + length
    assert reached == sizes


def test_the_cache_refuses_damaged_bytes_and_drops_the_least_used(tmp_path):
    cache, target = files.Cache(tmp_path / "cache", 250), tmp_path / "out"
    contents = [bytes([n]) * 100 for n in range(3)]
    a, b, c = (hashlib.sha256(data).hexdigest() for data in contents)
    cache.receive([(a, 0, contents[1])])
    assert not cache.copy_out(a, target)
    cache.receive([(digest, 0, data) for digest, data in zip((a, b, c), contents, strict=True)])
    os.utime(tmp_path / "cache" / b, (1, 1))
    cache.trim()
    assert [cache.copy_out(digest, target) for digest in (b, a, c)] == [False, True, True]
    assert target.read_bytes() == contents[2]
