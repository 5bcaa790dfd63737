"""Key files for tests and benchmarks."""

from pathlib import Path

from .paths import STAGE
from .process import run


def make(path: Path) -> Path:
    run(STAGE / "bin/seqlane", "keygen", path)
    return path


def traces(key: Path) -> list[bytes]:
    """Pieces of the secret, in each form in which it could slip out."""
    secret = bytes.fromhex(key.read_text().partition(":")[2])
    pieces = [secret[at : at + 8] for at in range(0, len(secret), 8)]
    texts = [text for piece in pieces for text in (piece.hex(), piece.hex().upper(), ",".join(map(str, piece)))]
    return [*pieces, *(text.encode() for text in texts)]
