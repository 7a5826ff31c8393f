import random

import pytest

from benchmarks.gpu.archive import extract_parts, write_parts


def test_parts_round_trip_with_link_targets_and_detect_damage(tmp_path):
    content = random.Random(0).randbytes(10_000)
    (tmp_path / "weights.bin").write_bytes(content)
    (tmp_path / "source").mkdir()
    (tmp_path / "source/link.bin").symlink_to(tmp_path / "weights.bin")

    parts = write_parts(tmp_path / "source", tmp_path / "parts", part_bytes=4096)
    assert len(parts) == 3 and max(part.stat().st_size for part in parts) == 4096
    (tmp_path / "weights.bin").unlink()
    extract_parts(tmp_path / "parts", tmp_path / "output")
    assert (tmp_path / "output/link.bin").read_bytes() == content

    parts[1].write_bytes(b"truncated")
    with pytest.raises(SystemExit, match="part-01 is missing or damaged"):
        extract_parts(tmp_path / "parts", tmp_path / "output")
