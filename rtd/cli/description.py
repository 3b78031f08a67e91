"""A table's description, for people."""

from typing import Any

import anyio

import rtd
from rtd.cli.connection import RETRY_S
from rtd.cli.output import Format, Output
from rtd.cli.terminal import counted, printable, remark
from rtd.errors import RtdError
from rtd.format.types import parse_type
from rtd.units import format_size

_COUNT_S_MAX = 5.0


async def fetch_description(url: str | None, name: str, as_of: str | None = None) -> dict[str, Any]:
    """The daemon's description. Where that cannot tell the live rows, they are counted, if that is quick."""
    async with rtd.connect(url, retry_s=RETRY_S) as db:
        table = db.table(name)
        description = await table.describe()
        # An older daemon does not send this field.
        if description.get("live_rows") is None:
            description["live_rows"] = await _count(table)
        if as_of is not None:
            description |= {"as_of": as_of, "rows_as_of": await table.count(as_of=as_of)}
    return description


async def _count(table: rtd.Table) -> int | None:
    """A table that is huge or failing must still be described, so this says why it gives up and does not raise."""
    try:
        with anyio.fail_after(_COUNT_S_MAX):
            return await table.count()
    except TimeoutError:
        cause = f"that takes over {_COUNT_S_MAX:g} s; ask `rtd sql` for count(*)"
    except RtdError as error:
        cause = str(error)
    remark(f"rtd: the live rows were not counted: {cause}")
    return None


def print_description(description: dict[str, Any]) -> None:
    columns = [
        {"column": column["name"], "type": str(parse_type(column["type"])), "role": _role(column, description)}
        for column in description["columns"]
    ]
    print(printable(description["name"]), end="\n\n")
    Output(Format.TABLE).write_dicts(columns, {"column": "string", "type": "string", "role": "string"})
    print()
    facts = [(label, value) for label, value in _facts(description) if value is not None]
    width = max(len(label) for label, _ in facts)
    for label, value in facts:
        print(printable(f"{label:<{width}}  {value}"))


def _role(column: dict[str, Any], description: dict[str, Any]) -> str:
    roles = {"key": description["primary_key"], "partition": description["partition_by"]}
    return ", ".join(role for role, names in roles.items() if column["name"] in names)


def _facts(description: dict[str, Any]) -> list[tuple[str, object]]:
    memory = description["memory"]
    memory_rows = memory["building_rows"] + memory["sealed_rows"]
    memory_bytes = memory["building_bytes"] + memory["sealed_bytes"]
    live_rows = description["live_rows"]
    as_of = description.get("as_of")
    stored_rows = sum(level["rows"] for level in description["levels"])
    return [
        ("state", description["state"]),
        ("problem", description["problem"]),
        *(("warning", warning) for warning in description.get("warnings", ())),
        ("read-only", description["read_only"]),
        ("owner", description["owner"]),
        ("live rows", "not counted" if live_rows is None else f"{live_rows:,}"),
        ("earlier rows", None if as_of is None else f"{description['rows_as_of']:,} as of {as_of}"),
        ("stored rows", f"{stored_rows:,} in files, where replaced and deleted rows stay until a compaction"),
        ("snapshot", description["snapshot_id"] or "none yet"),
        ("offset", f"{description['offset']}, committed up to {description['committed_offset']}"),
        ("log", format_size(description["log_bytes"])),
        ("memory", f"{counted(memory_rows, 'row')} awaiting a commit, {format_size(memory_bytes)}"),
        *(_level_fact(level) for level in description["levels"]),
        *_iceberg_facts(description.get("iceberg")),
        *(_job_fact(job) for job in description.get("jobs", ())),
        *(fact for source in description.get("sources", ()) for fact in _source_facts(source)),
        *(("option", f"{key} = {value}") for key, value in sorted(description["options"].items())),
    ]


def _level_fact(level: dict[str, int]) -> tuple[str, object]:
    rows = counted(level["rows"], "stored row")
    files = counted(level["files"], "file")
    return f"level {level['level']}", f"{rows}, {format_size(level['bytes'])}, {files}"


def _iceberg_facts(iceberg: dict[str, Any] | None) -> list[tuple[str, object]]:
    if iceberg is None:
        return []
    behind = iceberg["snapshots_behind"]
    standing = f"{counted(behind, 'snapshot')} behind" if behind else "up to date"
    return [
        ("iceberg", f"{iceberg['format']}, {standing if iceberg['metadata_location'] else 'not published yet'}"),
        ("  location", iceberg["location"]),
        ("  metadata", iceberg["metadata_location"]),
        *(("  left out", f"tag {tag}: {reason}") for tag, reason in iceberg["tags_left_out"].items()),
    ]


def _job_fact(job: dict[str, Any]) -> tuple[str, object]:
    return "job", f"{job['id']}, {job['kind']}, {job['state']}, {job['done']:,} of {counted(job['total'], 'row')}"


def _source_facts(source: dict[str, Any]) -> list[tuple[str, object]]:
    return [
        ("source", f"{source['name']}, {source['state']}, from {source['upstream']}"),
        ("  progress", source["progress"]),
        ("  lag", None if source["lag_s"] is None else f"{source['lag_s']:.3f} s"),
        ("  position", source["position"]),
        ("  last error", source["last_error"]),
        *(("  warning", warning) for warning in source.get("warnings", ())),
    ]
