import threading

import fsspec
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
    monkeypatch.setattr(fsspec, "available_protocols", lambda: [scheme])
    monkeypatch.setattr(fsspec, "get_filesystem_class", {scheme: StandIn}.get)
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
