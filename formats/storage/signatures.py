"""Sound files that Feedline cannot read, known by their first bytes, so that none of them is taken for damage."""

from __future__ import annotations

import re

from feedline.formats.storage.byte_streams import UnsupportedData

_DECOMPRESS = "decompress it, or compress it with gzip or zstd"
_EXTRACT = "extract its files first"
_DECRYPT = "decrypt it first"
_UNSUPPORTED = [
    (rb"\x04\x22\x4d\x18[\x40-\x7f]|\x02\x21\x4c\x18", "compressed with LZ4", _DECOMPRESS),
    (rb"\xff\x06\x00\x00(sNaPpY|S2sTwO)|\x82SNAPPY\x00", "compressed with Snappy", _DECOMPRESS),
    (rb"\x89LZO\x00\r\n\x1a\n", "compressed with lzop", _DECOMPRESS),
    (rb"LZIP[\x00\x01]", "compressed with lzip", _DECOMPRESS),
    (rb"\x5d\x00\x00..(\xff{8}|.{5}\x00{3})\x00", "compressed in the old LZMA format", _DECOMPRESS),
    (rb"\x1f\x9d[\x89-\x90]", "compressed with Unix compress", _DECOMPRESS),
    (rb"[\x22-\x27]\xb5\x2f\xfd", "compressed with a version of zstd before 0.8", _DECOMPRESS),
    (rb"\x78\xbb.{0,62}[\x00-\x08\x0e-\x1f]", "compressed with zlib and a preset dictionary", _DECOMPRESS),
    (rb"PK\x03\x04", "a zip archive or Excel workbook", f"{_EXTRACT}, or save its table as CSV"),
    (rb"\xd0\xcf\x11\xe0", "an Excel workbook or other Office file", "save its table as CSV"),
    (rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", _EXTRACT),
    (rb"Rar!\x1a\x07", "a RAR archive", _EXTRACT),
    (rb"PAR1\x15|PARE.{3}\x00", "Parquet", "read it with ParquetDataset"),
    (rb"ARROW1\x00\x00", "Arrow", "read it with ArrowDataset"),
    (rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "Riegeli or ArrayRecord", "read it with that library and from_sequence"),
    (rb"Salted__", "encrypted with OpenSSL", _DECRYPT),
    (rb"age-encryption\.org/v1\n|-----BEGIN AGE ENCRYPTED FILE-----", "encrypted with age", _DECRYPT),
    # A session key, from a passphrase or for a public key.
    (rb"[\x8c\xc3].[\x04\x05][\x01-\x0d][\x00-\x03]", "encrypted with OpenPGP", _DECRYPT),
    (rb"(\x84.|\x85[\x00-\x04].)\x03.{8}[\x01\x10\x12]", "encrypted with OpenPGP", _DECRYPT),
    (rb"-----BEGIN PGP MESSAGE-----", "encrypted with OpenPGP", _DECRYPT),
    (rb"\x00GITCRYPT\x00", "encrypted with git-crypt", _DECRYPT),
    (rb"version https://git-lfs[^\n]*\noid sha256:", "a Git LFS pointer", "fetch its data with `git lfs pull`"),
]


def refuse_unsupported(head: bytes) -> None:
    """Raises if `head` is the start of such a file."""
    for signature, kind, remedy in _UNSUPPORTED:
        if re.match(signature, head, re.DOTALL):
            raise UnsupportedData(f"the file is {kind}, which this source does not read; {remedy}")
