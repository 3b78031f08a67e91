import asyncio
import errno
import os
import re
import stat
import threading

import pytest

from rtd.backend import open_backend


@pytest.fixture
async def backend(tmp_path):
    async with open_backend(str(tmp_path)) as opened:
        yield opened


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


async def test_the_url_is_the_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = tmp_path / "a b%41"
    for spelling in ("a b%41", "./a b%41/", root.as_uri(), root.as_uri().replace("://", "://localhost")):
        async with open_backend(spelling) as backend:
            assert backend.url == str(root)
    with pytest.raises(ValueError, match="takes no host"):
        await open_backend("file://relative/path").__aenter__()


@pytest.mark.parametrize("method", ["write", "create"])
async def test_new_folders_then_the_bytes_then_the_name_are_synced(backend, tmp_path, monkeypatch, method):
    synced = []
    file = tmp_path / "a/b/file"
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor), file.exists())))
    await getattr(backend, method)("a/b/file", b"data")
    expected = [(tmp_path, False), (tmp_path / "a", False), (file, False), (file.parent, True)]
    assert [(status.st_ino, named) for status, named in synced] == [(p.stat().st_ino, named) for p, named in expected]
    assert synced[2][0].st_size == 4


async def test_a_failed_write_leaves_the_old_file_and_no_other(backend, monkeypatch):
    await backend.write("file", b"old")
    seen = []

    def fail_on_files(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            seen.extend(sorted(os.listdir(backend.url)))
            raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "fsync", fail_on_files)
    with pytest.raises(OSError, match="No space"):
        await backend.write("file", b"new")
    assert re.fullmatch(r"\.\w{16}\.tmp", seen[0])
    assert [entry.name for entry in await backend.list("")] == ["file"]
    assert await backend.read("file") == b"old"


async def test_a_folder_that_could_not_be_synced_is_not_left_to_be_trusted(backend, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        await backend.write("a/file", b"")
    assert await backend.list("") == []


async def test_a_file_in_place_of_a_folder_is_not_a_lost_race(backend):
    await backend.write("a", b"")
    for path in ("a/file", "a/b/file"):
        with pytest.raises(NotADirectoryError):
            await backend.create(path, b"")


async def test_a_disk_without_hard_links_cannot_create(backend, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    with pytest.raises(NotImplementedError, match="hard links"):
        await backend.create("file", b"")


async def test_pruning_breaks_no_concurrent_write(backend, tmp_path):
    async def churn(path):
        for _ in range(25):
            await backend.write(path, b"x")
            assert await backend.read(path) == b"x"
            await backend.delete(path)

    await asyncio.gather(*(churn(f"a/b/c/{n}") for n in range(4)))
    assert await backend.list("") == []
    assert tmp_path.is_dir()


async def test_a_write_survives_another_process_pruning_its_folder(backend, monkeypatch):
    mkdir, pruned = os.mkdir, []

    def make_then_lose(folder):
        mkdir(folder)
        if folder not in pruned:
            pruned.append(folder)
            os.rmdir(folder)

    monkeypatch.setattr(os, "mkdir", make_then_lose)
    await backend.write("a/b/file", b"x")
    assert len(pruned) == 2
    assert await backend.read("a/b/file") == b"x"


async def test_small_files_written_together_share_one_sync_of_their_folder(backend, monkeypatch):
    await backend.write("a/taken", b"old")
    fsync, synced = os.fsync, []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(stat.S_ISDIR(os.fstat(file).st_mode)) or fsync(file))
    calls = [backend.write("a/1", b"1"), backend.create("a/taken", b"new"), backend.create("a/2", b"2")]
    first, taken, second = await asyncio.gather(*calls, return_exceptions=True)
    assert (first, type(taken), second) == (None, FileExistsError, None)
    assert synced == [False, False, False, True]
    assert [await backend.read(f"a/{name}") for name in ("1", "taken", "2")] == [b"1", b"old", b"2"]


async def test_a_cancelled_write_does_not_harm_the_others_of_its_group(backend):
    leaving, staying = (asyncio.create_task(backend.write(name, b"x")) for name in ("1", "2"))
    await asyncio.sleep(0)
    leaving.cancel()
    await staying
    assert await backend.read("2") == b"x"


async def test_every_file_of_a_group_fails_if_its_folder_cannot_be_synced(backend, monkeypatch):
    def fail_on_folders(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail_on_folders)
    errors = await asyncio.gather(backend.write("1", b""), backend.write("2", b""), return_exceptions=True)
    assert [error.errno for error in errors] == [errno.EIO, errno.EIO]


async def test_a_folder_that_is_being_synced_holds_up_only_the_writes_into_it(backend, tmp_path, monkeypatch):
    await backend.write("slow/file", b"")
    slow, entered, release = (tmp_path / "slow").stat().st_ino, threading.Event(), threading.Event()

    def fsync(descriptor):
        if os.fstat(descriptor).st_ino == slow:
            entered.set()
            assert release.wait(30)

    monkeypatch.setattr(os, "fsync", fsync)
    held = [asyncio.create_task(backend.write("slow/new/1", b""))]
    assert await asyncio.to_thread(entered.wait, 30)
    held += [asyncio.create_task(backend.write(path, b"")) for path in ("slow/new/2", "slow/new/deeper/3")]
    await backend.write("other/new/file", b"")
    assert os.listdir(tmp_path / "slow/new") == []
    release.set()
    await asyncio.gather(*held)


async def test_a_write_after_closing_raises(tmp_path):
    async with open_backend(str(tmp_path)) as backend:
        pass
    with pytest.raises(RuntimeError, match="shutdown"):
        await backend.write("file", b"")
