"""What is particular to S3 among stores: its client, its parts and its checksums."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from nnetbuild.errors import NnetbuildError

URL_PREFIXES = ("s3://", "s3a://")

Call = Callable[..., Any]  # Makes one of S3's requests about one file, by botocore's names.

_SMALLEST_PART = 1 << 23  # Bytes.
_MOST_PARTS = 9000  # S3 allows 10,000.


def connect(timeout: float, **options: Any) -> Any:
    """Return an fsspec file system that serves every bucket, and tries each request only once."""
    import fsspec

    # s3fs and botocore each retry too, which would multiply the wait.
    defaults = {"connect_timeout": timeout, "read_timeout": timeout, "retries": {"max_attempts": 0}}
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    system = fsspec.filesystem("s3", config_kwargs=defaults | configured, **options)
    system.retries = 1
    return system


def upload(source: Path, call: Call) -> None:
    """Send a local file. A large one goes in parts, so that a failure repeats only its own part."""
    size = source.stat().st_size
    if size < single_request_limit(size):
        call("put_object", Body=source.read_bytes())
        return
    upload_id = call("create_multipart_upload")["UploadId"]
    try:
        parts = []
        with source.open("rb") as file:
            for number, part in enumerate(iter(partial(file.read, _part_size(size)), b""), 1):
                answer = call("upload_part", UploadId=upload_id, PartNumber=number, Body=part)
                parts.append({"PartNumber": number, "ETag": answer["ETag"]})
        call("complete_multipart_upload", UploadId=upload_id, MultipartUpload={"Parts": parts})
    except BaseException:
        with suppress(NnetbuildError, OSError):  # Parts that are left behind are paid for.
            call("abort_multipart_upload", UploadId=upload_id, retries=0)
        raise


def single_request_limit(size: int) -> int:
    """Return the bytes below which a file of this size is sent whole, and not in parts."""
    return 2 * _part_size(size)


def etag(path: Path) -> str:
    """Return the checksum that S3 gives a local file that is sent with `upload`."""
    size = path.stat().st_size
    md5 = partial(hashlib.md5, usedforsecurity=False)
    with path.open("rb") as file:
        if size < single_request_limit(size):
            return md5(file.read()).hexdigest()
        parts = iter(partial(file.read, _part_size(size)), b"")
        digests = [md5(part).digest() for part in parts]
    return f"{md5(b''.join(digests)).hexdigest()}-{len(digests)}"


def _part_size(size: int) -> int:
    return max(_SMALLEST_PART, size // _MOST_PARTS)
