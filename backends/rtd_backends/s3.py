"""Storage on S3 and its look-alikes.

s3fs supplies the settings, the credentials and the client. Requests go straight to that client, because s3fs's file
methods read patterns and versions into keys, retry on their own, and blur the replies that a commit must tell apart.
"""

import base64
import hashlib
import logging
import re
import secrets
import zlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import anyio
from aiobotocore.httpsession import AIOHTTPSession
from botocore.exceptions import ClientError
from s3fs import S3FileSystem

from rtd.backend import Backend, Entry, probe_creates
from rtd_backends.paths import check_path, check_range, folder_prefix

log = logging.getLogger(__name__)


class _SendOnce(AIOHTTPSession):  # type: ignore[misc]
    """aiohttp resends a request when its connection breaks, so a create that landed would come back as a lost race.

    It has no public switch for that. A body that claims to be consumed is not resent, but before aiobotocore 3.11 such
    a request cannot follow a bucket to its region either.
    """

    async def _get_session(self, *arguments: Any, **options: Any) -> Any:
        session = await super()._get_session(*arguments, **options)
        session._retry_connection = False
        return session


_CONFIG: dict[str, Any] = {
    "http_session_cls": _SendOnce,
    "connect_timeout": 10,
    "read_timeout": 30,
    "max_pool_connections": 64,
    "retries": {"total_max_attempts": 1},
    # botocore would hash bodies on the event loop. A checksum that is made in a thread protects them instead.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}
_UPLOAD_BYTES_PER_S_MIN = 64 * 1024
# The ARN of an access point may stand for a bucket's name. It has slashes of its own, and more of them on an outpost.
_ARN = r"arn:[\w-]+:[\w-]+:[\w-]*:\d{12}:(?:outpost[/:][\w-]+[/:])?accesspoint[/:]"
_BUCKET_AND_FOLDER = re.compile(rf"((?:{_ARN})?[\w.-]+)(?:/(.*))?", re.ASCII | re.DOTALL)
# AWS reserves these endings for directory buckets, and for the access points of those.
_DIRECTORY_BUCKET_SUFFIXES = ("--x-s3", "--xa-s3")


@asynccontextmanager
async def open_s3(url: str, options: Mapping[str, Any]) -> AsyncIterator[Backend]:
    """Open `s3://bucket/prefix`. The options are those of `s3fs.S3FileSystem`. Opening sends nothing to the store."""
    scheme, _, place = url.partition("://")
    scheme = scheme.lower()
    if not (parts := _BUCKET_AND_FOLDER.fullmatch(place.rstrip("/"))):
        raise ValueError("an S3 URL is s3://bucket/prefix; credentials go in AWS_* variables or the storage options")
    bucket, folder = parts.groups("")
    prefix = folder_prefix(folder)
    config = _CONFIG | dict(options.get("config_kwargs", {}))
    config["s3"] = {"payload_signing_enabled": False, **config.get("s3", {})}
    fixed = {"asynchronous": True, "skip_instance_cache": True, "use_listings_cache": False, "cache_regions": False}
    try:
        filesystem = S3FileSystem(**{**options, **fixed, "config_kwargs": config})
        client = await filesystem.set_session()
    except (TypeError, ValueError) as error:
        raise ValueError(f"bad S3 settings: {_describe(error)}") from None
    except Exception as error:
        raise OSError(f"cannot set up the S3 client: {_describe(error)}") from None
    kind = S3aBackend if scheme == "s3a" else S3Backend
    try:
        yield kind(client, scheme, bucket, prefix, filesystem.s3_additional_kwargs | filesystem.req_kw)
    finally:
        with anyio.move_on_after(5, shield=True):
            await client.close()


class S3Backend:
    """Each call is one request, or one for each page of a listing. It keeps no state between calls."""

    creates_atomically = True

    def __init__(self, client: Any, scheme: str, bucket: str, prefix: str, extras: Mapping[str, Any]) -> None:
        # The scheme stays as it was given, since other engines choose their file system by it.
        self.url = f"{scheme}://{bucket}/{prefix}".removesuffix("/")
        self._client = client
        self._scheme = scheme
        self._bucket = bucket
        self._prefix = prefix
        self._extras = extras

    async def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        check_range(start, end)
        key = self._key(path)
        # HTTP has no empty range, so that one asks for a byte.
        last = "" if end is None else max(start, end - 1)
        span = {} if (start, end) == (0, None) else {"Range": f"bytes={start}-{last}"}
        with self._faults("read", key):
            try:
                reply = await self._send("get_object", Key=key, **span)
            except ClientError as error:
                if _status(error) == 416:  # The range starts past the end.
                    return b""
                raise
            try:
                data: bytes = await reply["Body"].read()
            finally:
                reply["Body"].close()
        if "ContentRange" not in reply:  # A server may ignore the range.
            return data[start:end]
        return data if end is None else data[: end - start]

    async def write(self, path: str, data: bytes | memoryview) -> None:
        await self._put("write", self._key(path), data)

    async def create(self, path: str, data: bytes) -> None:
        await self._put("create", self._key(path), data, IfNoneMatch="*")

    async def list(self, folder: str) -> Sequence[Entry]:
        prefix = self._prefix + folder_prefix(folder)
        entries = []
        with self._faults("list", prefix):
            async for page in self._pages(Prefix=prefix, Delimiter="/"):
                entries += [Entry(child["Prefix"][len(prefix) : -1], True) for child in page.get("CommonPrefixes", ())]
                entries += [
                    Entry(file["Key"][len(prefix) :], False, file["Size"], int(file["LastModified"].timestamp() * 1000))
                    for file in page.get("Contents", ())
                ]
        # Other tools mark a folder with an object of the folder's own name.
        return [entry for entry in entries if entry.name]

    async def delete(self, path: str) -> None:
        await self._delete(self._key(path))

    async def tidy(self, folder: str) -> Sequence[str]:
        """Remove the objects by which other tools have marked folders that are now empty."""
        prefix = self._prefix + folder_prefix(folder)
        with self._faults("list", prefix):
            keys = [file["Key"] async for page in self._pages(Prefix=prefix) for file in page.get("Contents", ())]
        # In this order, the files of a marked folder come before its marker, with nothing from outside in between.
        last_file = ""
        for key in sorted(keys, reverse=True):
            if not key.endswith("/"):
                last_file = key
            elif not last_file.startswith(key):
                await self._delete(key)
        return []

    async def _pages(self, **arguments: str) -> AsyncIterator[Any]:
        page = await self._send("list_objects_v2", **arguments)
        yield page
        while page["IsTruncated"]:
            page = await self._send("list_objects_v2", **arguments, ContinuationToken=page["NextContinuationToken"])
            yield page

    async def _delete(self, key: str) -> None:
        with self._faults("delete", key):
            try:
                await self._send("delete_object", Key=key)
            except ClientError as error:
                if _code(error) != "NoSuchKey":  # S3 never says this, but some look-alikes do.
                    raise

    def _key(self, path: str) -> str:
        return self._prefix + check_path(path)

    async def _put(self, action: str, key: str, data: bytes | memoryview, **condition: str) -> None:
        body, checksum = await anyio.to_thread.run_sync(_with_checksum, data, self._bucket)
        # The read timeout starts once the body is sent, so it would not end a stalled upload.
        config = self._client.meta.config
        patience_s = (config.connect_timeout or 0) + (config.read_timeout or float("inf"))
        with self._faults(action, key), anyio.fail_after(patience_s + len(body) / _UPLOAD_BYTES_PER_S_MIN):
            await self._send("put_object", Key=key, Body=body, **checksum, **condition)

    async def _send(self, method: str, **arguments: object) -> Any:
        meta = self._client.meta
        accepted = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        extras = {name: value for name, value in self._extras.items() if name in accepted}
        return await getattr(self._client, method)(**{**extras, **arguments, "Bucket": self._bucket})

    @contextmanager
    def _faults(self, action: str, key: str) -> Iterator[None]:
        """Turn whatever the client raises into the protocol's errors. Causes are cut off, as they may hold secrets."""
        context = f"cannot {action} {self._scheme}://{self._bucket}/{key}"
        try:
            yield
        except ClientError as error:
            status = _status(error)
            code = _code(error)
            detail = error.response.get("Error", {}).get("Message") or "no details"
            message = f"{context}: {status} {code}: {detail}"
            if header := _refused_header(error):
                message += f" ({header})"
            if code == "NoSuchBucket":
                raise OSError(f"{context}: the bucket {self._bucket!r} does not exist") from None
            if action == "read" and code == "NoSuchKey":
                raise FileNotFoundError(message) from None
            if action == "create" and status == 412:
                raise FileExistsError(message) from None
            if action == "create" and status == 501 and header.lower() in ("", "if-none-match"):
                raise NotImplementedError(message) from None
            raise (PermissionError if status in (401, 403) else OSError)(message) from None
        except Exception as error:  # botocore, aiohttp and their parsers share no base class.
            raise OSError(f"{context}: {_describe(error)}") from None


class S3aBackend(S3Backend):
    """Also serves a store that has no conditional writes, because warehouses at `s3a://` already live on such stores.

    The first `create` probes the store and corrects `creates_atomically`. It cannot leave that to the engine's start,
    since `rtd.realtime` opens tables without an engine.
    """

    def __init__(self, client: Any, scheme: str, bucket: str, prefix: str, extras: Mapping[str, Any]) -> None:
        super().__init__(client, scheme, bucket, prefix, extras)
        self._strict = S3Backend(client, scheme, bucket, prefix, extras)
        self._is_probed = False
        self._creating = anyio.Lock()

    async def create(self, path: str, data: bytes) -> None:
        check_path(path)
        if not self._is_probed:
            if flaw := await probe_creates(self._strict, f".rtd-probe-{secrets.token_hex(16)}"):
                log.warning("%s %s: never let two writers use it at once", self.url, flaw)
                self.creates_atomically = False
            self._is_probed = True
        if self.creates_atomically:
            await self._strict.create(path, data)
            return
        async with self._creating:  # This settles races within this process only.
            try:
                await self.read(path, 0, 0)
            except FileNotFoundError:
                await self.write(path, data)
            else:
                raise FileExistsError(path)


def _with_checksum(data: bytes | memoryview, bucket: str) -> tuple[bytes, dict[str, str]]:
    """The body of an upload, and the argument that protects it.

    Directory buckets refuse Content-MD5. Other buckets get it, since not every look-alike of S3 knows CRC32.
    """
    if bucket.endswith(_DIRECTORY_BUCKET_SUFFIXES):
        name = "ChecksumCRC32"
        digest = zlib.crc32(data).to_bytes(4, "big")
    else:
        name = "ContentMD5"
        digest = hashlib.md5(data, usedforsecurity=False).digest()
    return bytes(data), {name: base64.b64encode(digest).decode()}


def _refused_header(error: ClientError) -> str:
    """The header that a 501 objects to, or nothing if the store does not say."""
    if _status(error) != 501:
        return ""
    details = error.response.get("Error", {})
    # A directory bucket names it only in the message: "This bucket does not support Content Md5 header."
    if "md5" in (details.get("Message") or "").lower():
        return "Content-MD5"
    return str(details.get("Header") or "")


def _status(error: ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


def _describe(error: Exception) -> str:
    """Name an error without the password that an endpoint's or a proxy's URL may carry."""
    return re.sub(r"://[^/\s]*@", "://", f"{type(error).__name__}: {error}").removesuffix(": ")
