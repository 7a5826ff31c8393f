"""A tar archive in numbered parts, for a machine that limits the size of an upload."""

import hashlib
import io
import json
import tarfile
import tempfile
from pathlib import Path

_CHECKSUMS_FILE = "checksums.json"


def write_parts(source_directory: Path, output_directory: Path, part_bytes: int) -> list[Path]:
    """Return the parts. `_CHECKSUMS_FILE` beside them lists their names and SHA-256 digests."""
    output_directory.mkdir(parents=True)
    checksums = {}
    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=3, dereference=True) as tar:
            tar.add(source_directory, ".")
        archive.seek(0)
        while content := archive.read(part_bytes):
            name = f"part-{len(checksums):02d}"
            (output_directory / name).write_bytes(content)
            checksums[name] = hashlib.sha256(content).hexdigest()
    (output_directory / _CHECKSUMS_FILE).write_text(json.dumps(checksums, indent=1))
    return [output_directory / name for name in checksums]


def extract_parts(parts_directory: Path, output_directory: Path) -> None:
    archive = io.BytesIO()
    for name, checksum in json.loads((parts_directory / _CHECKSUMS_FILE).read_text()).items():
        part = parts_directory / name
        content = part.read_bytes() if part.exists() else b""
        if hashlib.sha256(content).hexdigest() != checksum:
            raise SystemExit(f"{part} is missing or damaged. Copy it again.")
        archive.write(content)
    archive.seek(0)
    with tarfile.open(fileobj=archive) as tar:
        tar.extractall(output_directory, filter="data")
