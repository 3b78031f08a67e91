import asyncio
import base64
import hashlib
import traceback
import zlib

import pytest

from rtd.backend import open_backend
from rtd.backoff import RetryPolicy
from rtd.errors import UnavailableError, UnsupportedError
from tests.simulation.scenes import batch, keyed, keys
from tests.support.proxy import (
    FaultProxy,
    Hold,
    Reply,
    answer,
    cut_reply,
    delay,
    drop_reply,
    drop_request,
    forward,
    strip_header,
)
from tests.support.tables import running

NO_MD5 = "<Message>This bucket does not support Content Md5 header.</Message>"
CALLS = [("read", "file"), ("write", "file", b"x"), ("create", "new", b"x"), ("list", ""), ("delete", "file")]


@pytest.fixture
async def backend(s3, proxy):
    async with open_backend(s3.url, s3.through(proxy).options) as opened:
        yield opened


async def plain_failure(awaitable, message):
    """An error that no caller could take for "missing" or "already there"."""
    with pytest.raises(OSError, match=message) as caught:
        await awaitable
    assert caught.type is OSError
    return "".join(traceback.format_exception(caught.value))


async def test_each_call_is_one_request(backend, proxy):
    await backend.write("file", b"x" * 10)
    await backend.create("other", b"x")
    await backend.read("file")
    await backend.read("file", 2, 4)
    await backend.list("")
    await backend.delete("file")
    assert [request.method for request in proxy.requests] == ["PUT", "PUT", "GET", "GET", "GET", "DELETE"]
    assert [request.headers.get("if-none-match") for request in proxy.requests[:2]] == [None, "*"]
    assert proxy.requests[0].headers["content-md5"] == base64.b64encode(hashlib.md5(b"x" * 10).digest()).decode()
    assert proxy.requests[3].headers["range"] == "bytes=2-3"


async def test_settings_come_from_the_environment(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    async with open_backend(f"s3://{s3.name}") as backend:
        await backend.write("a?versionId=1", b"x")
        assert [entry.name for entry in await backend.list("")] == s3.keys() == ["a?versionId=1"]


async def test_request_options_go_to_the_calls_that_take_them(s3, proxy):
    options = s3.through(proxy).options | {"s3_additional_kwargs": {"ServerSideEncryption": "AES256"}}
    async with open_backend(s3.url, options) as backend:
        await backend.write("file", b"x")
        await backend.read("file")
    assert [request.headers.get("x-amz-server-side-encryption") for request in proxy.requests] == ["AES256", None]


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (412, "PreconditionFailed", FileExistsError),
        (412, None, FileExistsError),
        (409, "ConditionalRequestConflict", OSError),
        (501, "NotImplemented", NotImplementedError),
        (403, "AccessDenied", PermissionError),
        (404, "NoSuchKey", OSError),
    ],
)
async def test_a_create_is_judged_by_the_status(backend, proxy, status, code, kind):
    proxy.inject(answer(status, code))
    with pytest.raises(kind, match=str(status)) as caught:
        await backend.create("file", b"x")
    assert caught.type is kind
    assert proxy.count() == 1


@pytest.mark.parametrize("fault", [answer(503, "SlowDown"), answer(500), answer(404), drop_request])
async def test_faults_are_plain_errors_and_are_not_retried(backend, proxy, fault):
    for method, *arguments in CALLS:
        await backend.write("file", b"x")  # aiohttp would like to resend on a connection that it has used before.
        before = proxy.count()
        proxy.inject(fault)
        await plain_failure(getattr(backend, method)(*arguments), f"cannot {method} s3://")
        assert proxy.count() == before + 1


async def test_a_lost_reply_is_an_unknown_outcome(backend, proxy):
    await backend.list("")
    proxy.inject(drop_reply)
    await plain_failure(backend.create("file", b"ours"), "cannot create")
    with pytest.raises(FileExistsError):
        await backend.create("file", b"ours")
    assert await backend.read("file") == b"ours"


@pytest.mark.parametrize("data", [b"", b"x" * 3_000_000], ids=["empty", "large"])
async def test_a_create_of_any_size_is_never_resent_and_so_never_loses_a_race_to_itself(backend, s3, proxy, data):
    await backend.list("")
    proxy.inject(drop_reply)
    await plain_failure(backend.create("file", data), "cannot create")
    assert (proxy.count("PUT"), s3.get("warehouse/file")) == (1, data)


async def test_a_write_follows_a_bucket_to_its_region(backend, s3, proxy):
    moved = b"<Error><Code>PermanentRedirect</Code></Error>"
    proxy.inject(lambda request: Reply(301, {"x-amz-bucket-region": "eu-west-1"}, moved))
    await backend.write("file", b"x")
    assert "/eu-west-1/" in proxy.requests[-1].headers["authorization"]
    assert s3.get("warehouse/file") == b"x"


@pytest.mark.parametrize("scheme", ["s3", "s3a"])
@pytest.mark.parametrize("separator", ["/", ":"])
async def test_the_arn_of_an_access_point_stands_for_a_bucket(s3, proxy, scheme, separator):
    # An access point has a host name of its own. As an HTTP proxy, ours gets the request, and no name is looked up.
    proxy.inject(lambda request: Reply(200, {}, b"found"), times=None)
    proxies = {"http": proxy.endpoint, "https": proxy.endpoint}
    options = s3.options | {"endpoint_url": "http://localhost", "config_kwargs": {"proxies": proxies}}
    url = f"{scheme}://arn:aws:s3:us-east-1:123456789012:accesspoint{separator}lake/warehouse"
    async with open_backend(url, options) as backend:
        assert (backend.url, await backend.read("file")) == (url, b"found")
    assert [request.target for request in proxy.requests] == ["http://lake-123456789012.localhost/warehouse/file"]


async def test_the_slashes_in_an_outposts_arn_are_no_folders(s3):
    """botocore reaches an outpost only by TLS, which the proxy does not speak, so no request is made."""
    arn = "arn:aws:s3-outposts:us-east-1:123456789012:outpost/op-01/accesspoint/lake"
    async with open_backend(f"s3://{arn}/warehouse", s3.options) as backend:
        assert (backend._bucket, backend._prefix) == (arn, "warehouse/")


async def test_a_cut_or_garbled_reply_is_never_taken_for_data(backend, proxy):
    await backend.write("file", b"x" * 1000)
    proxy.inject(cut_reply, times=2)
    await plain_failure(backend.read("file"), "cannot read")
    await plain_failure(backend.list(""), "cannot list")
    proxy.inject(lambda request: Reply(200, body=b"<html>Sign in</html>"))
    await plain_failure(backend.list(""), "cannot list")


async def test_a_request_that_timed_out_may_land_later(s3, proxy):
    held = Hold()
    proxy.inject(held)
    proxy.inject(delay(30))
    options = s3.through(proxy).options | {"config_kwargs": {"read_timeout": 0.2}}
    async with open_backend(s3.url, options) as backend:
        await plain_failure(backend.create("file", b"late"), "Timeout")
        assert await asyncio.to_thread(held.arrived.wait, 30)
        await plain_failure(backend.read("file"), "Timeout")
    assert s3.keys() == []
    assert held.deliver().status == 200
    assert s3.get("warehouse/file") == b"late"


async def test_a_store_that_ignores_the_condition_shows_it_by_overwriting(backend, proxy):
    proxy.inject(strip_header("If-None-Match"), times=None)
    await backend.create("file", b"first")
    await backend.create("file", b"second")
    assert await backend.read("file") == b"second"


async def test_a_range_is_right_even_if_the_store_ignores_it(backend, proxy):
    await backend.write("file", b"0123456789")
    proxy.inject(strip_header("Range"))
    assert await backend.read("file", 3, 5) == b"34"


async def test_a_listing_spans_pages_and_skips_folder_markers(backend, s3, proxy):
    for key in ("", "a", "b/", "b/1", "c", "d", "e"):
        s3.client.put_object(Bucket=s3.name, Key=f"warehouse/{key}", Body=b"")

    def short_pages(request):
        request.target += "&max-keys=2"
        return forward(request)

    proxy.inject(short_pages, times=None)
    assert sorted(entry.name for entry in await backend.list("")) == list("abcde")
    assert proxy.count() == 3


async def test_a_missing_bucket_is_not_a_missing_file(s3):
    async with open_backend("s3://no-such-bucket/lake", s3.options) as backend:
        for method, *arguments in CALLS:
            await plain_failure(getattr(backend, method)(*arguments), "the bucket 'no-such-bucket' does not exist")


async def test_errors_hold_no_secrets(s3):
    password = "hunter" + "2"  # Tracebacks quote source lines.
    with FaultProxy(s3.endpoint) as proxy:
        proxy.inject(drop_request, times=None)
        options = s3.options | {"endpoint_url": proxy.endpoint.replace("://", f"://user:{password}@")}
        async with open_backend(s3.url, options | {"secret": password}) as backend:
            assert password not in await plain_failure(backend.read("file"), "cannot read")
    with pytest.raises(ValueError, match="credentials go in") as caught:
        await open_backend(f"s3://key:{password}@bucket/lake", s3.options).__aenter__()
    assert password not in str(caught.value)


async def test_an_unknown_option_is_named(s3):
    with pytest.raises(ValueError, match=r"bad S3 settings.*nonesuch"):
        await open_backend(s3.url, s3.options | {"nonesuch": 1}).__aenter__()


@pytest.mark.parametrize("scheme", ["s3a", "S3A", "s3n"])
async def test_a_warehouse_under_hadoops_names_is_the_same_one_and_can_be_taken_over(tmp_path, s3, scheme, caplog):
    async with running(tmp_path / "first", s3.url, storage_options=s3.options) as engine:
        await (await keyed(engine)).write(batch((1, "a")))
    async with running(tmp_path / "second", s3.url.replace("s3", scheme, 1), storage_options=s3.options) as engine:
        table = await engine.table("t")
        await table.takeover()
        await table.commit_write(await table.write(batch((2, "b"))))
        assert await keys(table, committed=True) == [1, 2]
    assert "two writers" not in caplog.text
    assert s3.keys("warehouse/.rtd-probe") == []


@pytest.mark.parametrize("finding", ["ignores", "refuses"])
async def test_s3a_serves_a_store_without_conditional_writes_with_a_warning(tmp_path, s3, proxy, caplog, finding):
    def old_store(request):
        if finding == "refuses" and "if-none-match" in request.headers:
            return refusal("<Message>not implemented</Message><Header>If-None-Match</Header>")
        return strip_header("If-None-Match")(request)

    proxy.inject(old_store, method="PUT", times=None)
    async with running(tmp_path, s3.url.replace("s3", "s3a", 1), storage_options=s3.through(proxy).options) as engine:
        table = await keyed(engine)
        await table.commit_write(await table.write(batch((1, "a"))))
        assert await keys(table, committed=True) == [1]
        with pytest.raises(UnsupportedError, match="cannot fence an owner"):
            await table.takeover()
    assert caplog.text.count(f"{finding} If-None-Match") == 1
    assert s3.keys("warehouse/.rtd-probe") == []


def refusal(details):
    return Reply(501, {}, f"<Error><Code>NotImplemented</Code>{details}</Error>".encode())


async def test_a_directory_bucket_gets_crc32_in_place_of_md5(tmp_path, s3, proxy):
    name = "lake--use1-az4--x-s3"
    session = (
        b"<CreateSessionResult><Credentials><SessionToken>testing</SessionToken><AccessKeyId>testing</AccessKeyId>"
        b"<SecretAccessKey>testing</SecretAccessKey><Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
        b"</CreateSessionResult>"
    )

    def directory_bucket(request):
        if request.target.endswith("?session"):
            return Reply(200, {}, session)
        if "content-md5" in request.headers:
            return refusal(NO_MD5)
        checksum = base64.b64encode(zlib.crc32(request.body).to_bytes(4, "big")).decode()
        if request.method == "PUT" and request.headers.get("x-amz-checksum-crc32") != checksum:
            return answer(400, "BadDigest")(request)
        request.target = request.target.replace(name, s3.name)
        return forward(request)

    proxy.inject(directory_bucket, times=None)
    async with running(tmp_path, f"s3://{name}/warehouse", storage_options=s3.through(proxy).options) as engine:
        table = await keyed(engine)
        await table.commit_write(await table.write(batch((1, "a"))))
        assert await keys(table, committed=True) == [1]


@pytest.mark.parametrize(
    ("details", "told"),
    [
        (NO_MD5, "does not support Content Md5 header"),
        ("<Message>not implemented</Message><Header>x-amz-acl</Header>", r"not implemented \(x-amz-acl\)"),
    ],
)
async def test_a_501_for_another_header_is_not_blamed_on_the_condition(backend, proxy, details, told):
    proxy.inject(lambda request: refusal(details))
    await plain_failure(backend.create("file", b"x"), told)


async def test_a_start_on_a_store_that_refuses_md5_gives_the_stores_message(tmp_path, s3, proxy, monkeypatch):
    monkeypatch.setattr("rtd.lake.storage.RETRY_BRIEFLY", RetryPolicy(0.01, 0.01, give_up_s=0.05))
    proxy.inject(lambda request: refusal(NO_MD5), method="PUT", times=None)
    with pytest.raises(UnavailableError, match="does not support Content Md5 header"):
        await running(tmp_path, s3.url, storage_options=s3.through(proxy).options).__aenter__()
