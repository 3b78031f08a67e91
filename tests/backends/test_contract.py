"""What `rtd.backend.Backend` promises, checked on every plugin."""

import asyncio
import time
import uuid

import pytest

from rtd.backend import open_backend


@pytest.fixture(params=["local", "s3", "s3a", "fsspec-objects", "fsspec-folders"])
async def backend(request, tmp_path):
    if request.param.startswith("s3"):
        bucket = request.getfixturevalue("s3")
        url, options = bucket.url.replace("s3", request.param, 1), bucket.options
    else:
        urls = {
            "local": f"{tmp_path}/root",
            "fsspec-objects": f"memory://{uuid.uuid4()}",
            "fsspec-folders": f"local://{tmp_path}/root",
        }
        url, options = urls[request.param], {}
    async with open_backend(url + "/", options) as opened:
        assert opened.url == url
        assert opened.creates_atomically == (request.param in ("local", "s3", "s3a"))
        yield opened


async def listing(backend, folder):
    return sorted(entry.name + "/" * entry.is_folder for entry in await backend.list(folder))


async def test_a_write_replaces_the_whole_file(backend):
    for data in (b"the first", b"", memoryview(b"0123456789")[2:5], bytes(range(256)) * 8192):
        await backend.write("a/b/file", data)
        read = await backend.read("a/b/file")
        assert type(read) is bytes
        assert read == data
    assert await listing(backend, "a/b") == ["file"]


@pytest.mark.parametrize("data", [b"0123456789", b""])
async def test_a_range_reads_like_a_slice(backend, data):
    await backend.write("file", data)
    for start, end in [(0, 1), (3, 7), (3, None), (9, 10), (5, 2**40), (0, 0), (4, 4), (10, None), (10, 12), (50, 60)]:
        assert await backend.read("file", start, end) == data[start:end]
    for start, end in [(-1, None), (5, 4)]:
        with pytest.raises(ValueError, match="not a range"):
            await backend.read("file", start, end)


async def test_only_files_can_be_read(backend):
    await backend.write("folder/file", b"x")
    for path in ("missing", "folder/missing", "folder", "folder/file/below"):
        with pytest.raises(FileNotFoundError):
            await backend.read(path)
    with pytest.raises(FileNotFoundError):
        await backend.read("missing", 2, 2)


async def test_racing_creates_have_one_winner(backend):
    attempts = [backend.create("new/file", bytes([n])) for n in range(8)]
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["FileExistsError"] * 7 + ["NoneType"]
    assert await backend.read("new/file") == bytes([outcomes.index(None)])
    assert await listing(backend, "new") == ["file"]


async def test_a_listing_has_what_lies_directly_in_the_folder(backend):
    assert await listing(backend, "") == []
    for path in ("top", "a/file", "a/.hidden.tmp", "a/deep/er/file", "ab/file"):
        await backend.write(path, b"12345")
    assert await listing(backend, "") == ["a/", "ab/", "top"]
    assert await listing(backend, "a") == [".hidden.tmp", "deep/", "file"]
    assert await listing(backend, "missing") == await listing(backend, "top") == []
    (entry,) = await backend.list("ab")
    assert entry.size == 5
    assert abs(entry.modified_ms / 1000 - time.time()) < 600


async def test_deleting_removes_one_file_and_can_be_repeated(backend):
    await backend.write("a/one", b"1")
    await backend.write("a/two", b"2")
    for path in ("a/one", "a/one", "never/there"):
        await backend.delete(path)
    assert await listing(backend, "a") == ["two"]


async def test_a_folder_goes_with_its_last_file(backend):
    await backend.write("a/b/c/file", b"1")
    await backend.write("a/kept", b"2")
    await backend.delete("a/b/c/file")
    assert await listing(backend, "a") == ["kept"]
    await backend.delete("a/kept")
    assert await listing(backend, "") == []


async def test_names_are_literal(backend):
    names = [
        "a",
        "?",
        "*",
        "[a]",
        "%61",
        "%2F",
        "%",
        "a?versionId=1",
        "a b",
        "a+b",
        "#",
        "é😀",
        "~",
        "a::b",
        "a\\b",
        "&<",
    ]
    for name in names:
        await backend.create(f"{name}/{name}", name.encode())
    assert await listing(backend, "") == sorted(f"{name}/" for name in names)
    for name in reversed(names):
        assert await listing(backend, name) == [name]
        assert await backend.read(f"{name}/{name}") == name.encode()
        await backend.delete(f"{name}/{name}")
        assert await listing(backend, name) == []


async def test_no_path_leaves_the_root(backend):
    for path in ("..", "../x", "a/../../x", "/x", "a//b", "./x", "a\0b"):
        for method, *data in [("read",), ("list",), ("delete",), ("write", b""), ("create", b"")]:
            with pytest.raises(ValueError, match="not a path below"):
                await getattr(backend, method)(path, *data)


async def test_tidying_keeps_every_file_and_names_the_emptied_folders_that_it_leaves(backend):
    for path in ("t/kept/a/file", "t/kept/b/file", "t/gone/a/file"):
        await backend.write(path, b"data")
    await backend.delete("t/kept/b/file")
    await backend.delete("t/gone/a/file")
    has_real_folders = backend.url.startswith("local://")
    assert sorted(await backend.tidy("t")) == (["gone", "kept/b"] if has_real_folders else [])
    assert await backend.read("t/kept/a/file") == b"data"
    assert await backend.tidy("missing") == []
