"""A storage plugin written against the release's docs/backends.md, and a program that keeps a table in it.

It registers itself for `vault://` in the working directory, as an installed package would.
"""

import asyncio
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import rtd
from rtd.backend import Entry, open_backend

FILES = {}


class Vault:
    """Has the members of `Backend` and no others."""

    creates_atomically = True

    def __init__(self, url):
        self.url = url

    async def read(self, path, start=0, end=None):
        if path not in FILES:
            raise FileNotFoundError(path)
        return FILES[path][0][start:end]

    async def write(self, path, data):
        assert isinstance(data, bytes | memoryview), type(data)
        FILES[path] = (bytes(data), int(1000 * time.time()))

    async def create(self, path, data):
        assert isinstance(data, bytes), type(data)
        if path in FILES:
            raise FileExistsError(path)
        await self.write(path, data)

    async def list(self, folder):
        prefix = f"{folder}/" if folder else ""
        entries = {}
        for path, (data, modified_ms) in FILES.items():
            if path.startswith(prefix):
                name, slash, _ = path.removeprefix(prefix).partition("/")
                entries[name] = Entry(name, True) if slash else Entry(name, False, len(data), modified_ms)
        return tuple(entries.values())

    async def delete(self, path):
        FILES.pop(path, None)


@asynccontextmanager
async def open_vault(url, options):
    assert options == {"shelf": 3}
    yield Vault(url)


def register():
    package = Path("plugins/rtd_vault-1.dist-info").resolve()
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: rtd-vault\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[rtd.backends]\nvault = __main__:open_vault\n")
    sys.path.append(str(package.parent))


async def main():
    async with rtd.open("first", warehouse="vault://lake", storage_options={"shelf": 3}) as db:
        table = await db.create_table("t", {"id": "BIGINT", "n": "INT"}, primary_key=["id"])
        await table.write([{"id": key, "n": 1} for key in range(100)], ack="committed")
        await table.write([{"id": key, "n": 2} for key in range(50)], ack="committed")
        await table.compact()
        await table.delete({"id": 0})

    # With another state directory, all that it knows comes from the plugin.
    async with rtd.open("second", warehouse="vault://lake", storage_options={"shelf": 3}) as db:
        table = db.table("t")
        assert await table.get(id=49) == {"id": 49, "n": 2}
        assert sorted((await table.read())["n"].to_pylist()) == [1] * 50 + [2] * 49
        assert await table.check() == []
        async with open_backend("vault://lake", {"shelf": 3}) as backend:
            assert "snapshot" in [entry.name for entry in await backend.list("default.db/t")]
        await db.drop_table("t")
        assert await db.tables() == []
    print("done")


register()
asyncio.run(main())
