import threading
from importlib import import_module

import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from rtd.backend import open_backend


@pytest.mark.parametrize(
    ("url", "message"),
    [("nonesuch://user:hunter2@x", "knows the scheme 'nonesuch'"), ("zip::memory://x", "one scheme")],
)
async def test_a_bad_scheme_is_named(url, message):
    with pytest.raises(ValueError, match=message) as caught:
        await open_backend(url).__aenter__()
    assert "hunter2" not in str(caught.value)


async def test_the_url_has_no_password_or_query():
    async with open_backend("memory://user:hunter2@host/lake?token=hunter2") as backend:
        assert backend.url == "memory://user@host/lake"


async def test_calls_run_off_the_loop_and_any_fault_is_an_os_error(monkeypatch):
    threads = []

    def fail(*_, **__):
        threads.append(threading.current_thread())
        raise RuntimeError("the library's own")

    monkeypatch.setattr(MemoryFileSystem, "info", fail)
    async with open_backend("memory://faulty") as backend:
        with pytest.raises(OSError, match="the library's own"):
            await backend.create("file", b"")
        monkeypatch.undo()
        assert await backend.list("") == []
    assert threads[0] is not threading.current_thread()


def register(monkeypatch, scheme, kind):
    """fsspec has no public way to take a registration back."""
    monkeypatch.setitem(import_module("fsspec.registry")._registry, scheme, kind)


async def test_the_file_system_gets_the_options_and_what_the_url_says(monkeypatch):
    given = {}

    class Remote(MemoryFileSystem):
        def __init__(self, **options):
            given.update(options)
            super().__init__(**options)

        @staticmethod
        def _get_kwargs_from_urls(path):
            return {"host": path.split("/")[2]}

    register(monkeypatch, "remote", Remote)
    async with open_backend("remote://there/lake", {"encoding": "cp1252", "host": "there"}):
        assert given == {"host": "there", "encoding": "cp1252", "use_listings_cache": False}
    async with open_backend("remote://there/lake", {"host": "elsewhere"}):
        assert given["host"] == "elsewhere"
    async with open_backend("remote://user:a::b@[::1]:21/lake", {}):
        assert given["host"] == "user:a::b@[::1]:21"


async def test_two_colons_in_a_path_are_no_chain_of_file_systems(tmp_path):
    async with open_backend(f"local://{tmp_path}/a::b") as backend:
        await backend.write("file", b"x")
    assert (tmp_path / "a::b/file").read_bytes() == b"x"


def stand_in(monkeypatch, scheme, protocol):
    """Have a scheme lead to the local disk, under the names that a store's own file system gives itself."""
    renames = []

    class StandIn(LocalFileSystem):
        def __init__(self, **options):
            super().__init__(auto_mkdir=True, **options)

        @classmethod
        def _strip_protocol(cls, path):
            return path.rpartition("://")[2]

        def mv(self, source, target):
            renames.append(target)
            super().mv(source, target)

    StandIn.protocol = protocol
    register(monkeypatch, scheme, StandIn)
    return renames


@pytest.mark.parametrize(
    ("scheme", "protocol", "is_object_store"),
    [
        ("abfss", ("abfs", "az", "abfss"), True),
        ("abfss", "abfs", True),
        ("wasbs", ("abfs", "az", "abfss"), True),
        ("gs", ("gs", "gcs"), True),
        ("oci", ["oci", "ocilake"], True),
        ("tosfs", ("tos",), True),
        ("sftp", ("sftp", "ssh"), False),
    ],
)
async def test_an_object_store_is_written_without_a_rename(tmp_path, monkeypatch, scheme, protocol, is_object_store):
    renames = stand_in(monkeypatch, scheme, protocol)
    async with open_backend(f"{scheme}://{tmp_path}") as backend:
        await backend.write("folder/file", b"x")
        assert await backend.read("folder/file") == b"x"
    assert len(renames) == (0 if is_object_store else 1)


@pytest.mark.parametrize("scheme", ["abfs", "abfss"])
async def test_the_emptied_folders_of_an_azure_account_are_not_listed(tmp_path, monkeypatch, scheme):
    stand_in(monkeypatch, scheme, ("abfs", "az", "abfss"))
    async with open_backend(f"{scheme}://{tmp_path}") as backend:
        await backend.write("dropped/schema/schema-0", b"x")
        await backend.write("kept/schema/schema-0", b"x")
        await backend.delete("dropped/schema/schema-0")
        assert [entry.name for entry in await backend.list("")] == ["kept"]
