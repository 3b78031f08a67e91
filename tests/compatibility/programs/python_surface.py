"""Prints the surface that Python can see, as JSON: the public modules, the command line and the settings.

tests/compatibility/surface.py describes the form.
"""

import asyncio
import dataclasses
import enum
import importlib
import inspect
import json
import re
from importlib.metadata import distribution

import typer

import rtd

# The protocols of `async with`, `for` and the like, which users call without naming them.
SPECIAL_METHODS = {
    *("__aenter__", "__aexit__", "__aiter__", "__await__"),
    *("__enter__", "__exit__", "__iter__", "__next__"),
    *("__add__", "__arrow_c_stream__"),
}

# In rtd.realtime, only the members that docs/realtime.md names are public. The page takes in the two protocols whole,
# and with them `StoreStatistics`, which a store must build.
REALTIME_MEMBERS = {
    "ArrowRealtimeStore": {"write", "seal", "view", "release", "statistics"},
    "DurableOffsets": {"of"},
    "PartitionBucket": {"partition", "bucket"},
    "RealtimeCommitProgress": {"bucket", "start", "end", "previous_end"},
    "RealtimeContext": {"layout", "durable_offsets", "statistics", "close"},
    "RealtimeSchemaLayout": {"input", "store_write", "commit", "query"},
    "RealtimeWriter": {
        *("write", "seal", "prepare_commit_with_progress", "commit_with_progress"),
        *("refresh_committed_snapshot", "close"),
    },
    "ScanPlan": {"splits", "read", "report", "close"},
    "ScanReport": {"buckets_read", "buckets_skipped", "upper_levels", "level_0", "memory"},
    "Split": set(),
}

# Users receive these and never build them, so their constructors are not public.
RECEIVED = {
    *("Database", "Table"),
    *("DurableOffsets", "RealtimeCommitProgress", "RealtimeSchemaLayout", "ScanPlan", "ScanReport", "Split"),
}

# Users write classes for these, so a new member or parameter breaks them, even an optional one.
PROTOCOLS = {"Backend", "ReadView", "RealtimeStore"}

offers = set()
demands = {}


def add_signature(name, function, *, is_method=False, is_implemented_by_users=False):
    parameters = list(inspect.signature(function).parameters.values())[1 if is_method else 0 :]
    demands[f"{name}()"] = []
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:
            offers.add(f"{name}() takes any arguments by position")
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            offers.add(f"{name}() takes any arguments by keyword")
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            offers.add(f"{name}() takes {parameter.name} at position {position}")
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            offers.add(f"{name}() takes {parameter.name} by keyword")
        if parameter.default is not parameter.empty:
            offers.add(f"{name}() defaults {parameter.name} to {parameter.default!r}")
        if parameter.default is parameter.empty or is_implemented_by_users:
            demands[f"{name}()"].append(parameter.name)


def add_members(name, subject, only=None, *, is_protocol=False):
    """`subject` is a class, or an instance, which also shows the attributes that its constructor sets."""
    kind = subject if inspect.isclass(subject) else type(subject)
    members = set(dir(subject))
    if dataclasses.is_dataclass(kind):
        members |= {field.name for field in dataclasses.fields(kind)}
    if issubclass(kind, BaseException):
        members -= set(dir(BaseException))
    public = {member for member in members if not member.startswith("_") and (only is None or member in only)}
    for member in public | (members & SPECIAL_METHODS):
        offers.add(f"{name}.{member}")
        value = inspect.getattr_static(kind, member, None)
        if member in public and inspect.isfunction(value):
            add_signature(f"{name}.{member}", value, is_method=True, is_implemented_by_users=is_protocol)
        if issubclass(kind, BaseException) and isinstance(value, int | str):
            offers.add(f"{name}.{member} is {value!r}")
    if is_protocol:
        demands[name] = sorted(public)


def add_class(name, kind):
    short_name = name.rpartition(".")[2]
    if issubclass(kind, enum.Enum):
        offers.update(f"{name}.{member.name} is {member.value!r}" for member in kind)
        return
    add_members(name, kind, REALTIME_MEMBERS.get(short_name), is_protocol=short_name in PROTOCOLS)
    if issubclass(kind, BaseException):
        offers.update(f"{name} is caught as {base.__name__}" for base in kind.__mro__)
    elif short_name not in RECEIVED | PROTOCOLS:
        add_signature(name, kind)


def add_module(module_name):
    module = importlib.import_module(module_name)
    for short_name in module.__all__:
        name = f"{module_name}.{short_name}"
        value = getattr(module, short_name)
        offers.add(name)
        if inspect.isclass(value):
            add_class(name, value)
        elif inspect.isfunction(value):
            add_signature(name, value)


async def add_what_the_client_returns():
    """These classes have no public names, so they are found as users find them."""
    async with rtd.open("async") as db:
        table = await db.create_table("t", {"n": "INT"})
        add_members("rtd.Table", table)
        add_members("rtd.Table.scan()", table.scan())
        add_members("rtd.Table.changes()", table.changes())
        add_members("rtd.Table.writer()", table.writer())
        add_members("rtd.Database.sql()", db.sql("select 1"))
        async with table.scan() as batches:
            add_members("entered rtd.Table.scan()", batches, {"schema", "snapshot_id", "offset"})


def add_what_the_blocking_client_returns():
    with rtd.blocking(rtd.open("blocking")) as db:
        table = db.create_table("t", {"n": "INT"})
        add_members("blocking Database", db)
        add_members("blocking Database.sql()", db.sql("select 1"))
        add_members("blocking Table", table)
        add_members("blocking Table.scan()", table.scan())
        add_members("blocking Table.changes()", table.changes())
        add_members("blocking Table.writer()", table.writer())
        with table.scan() as batches:
            add_members("entered blocking Table.scan()", batches)


async def add_what_the_realtime_library_returns():
    from rtd.realtime import RealtimeContext, open_table, plan_scan

    async with open_table("lake", "t", create={"columns": [{"name": "n", "type": "INT"}]}) as table:
        context = RealtimeContext(table)
        async with await plan_scan(context) as plan:
            instances = {"RealtimeContext": context, "RealtimeSchemaLayout": context.layout, "ScanPlan": plan}
            for name, instance in instances.items():
                add_members(f"rtd.realtime.{name}", instance, REALTIME_MEMBERS[name])
            figures = {"files_read", "files_skipped", "parts_read", "parts_skipped", "rows_read", "rows_passed"}
            add_members("rtd.realtime.ScanReport.memory", plan.report.memory, figures)


def choices_of(parameter, command):
    """Typer shows them only in the help, as in `--format <csv|jsonl>`."""
    usage, _ = parameter.get_help_record(typer.Context(command)) or ("", "")
    listed = re.search(r"[\w-]+(\|[\w-]+)+", usage)
    return listed[0].split("|") if listed else []


def add_command(name, command):
    offers.add(f"command `{name}`")
    demands[f"command `{name}`"] = []
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            spellings = [f"argument {arguments.index(parameter)}"]
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
        for spelling in spellings:
            subject = f"`{name}` {spelling}"
            offers.add(f"{subject} takes {'no' if getattr(parameter, 'is_flag', False) else 'a'} value")
            offers.update(f"{subject} accepts {choice}" for choice in choices_of(parameter, command))
            if parameter.multiple or parameter.nargs == -1:
                offers.add(f"{subject} may repeat")
            if parameter.envvar:
                offers.add(f"{subject} reads {parameter.envvar}")
            if not parameter.required:
                offers.add(f"{subject} defaults to {parameter.default!r}")
        if parameter.required:
            demands[f"command `{name}`"].append(spellings[0])
    for child_name, child in getattr(command, "commands", {}).items():
        add_command(f"{name} {child_name}", child)


def add_settings(section, model):
    demands[section] = []
    for key, field in model.model_fields.items():
        offers.add(f"{section} {key}")
        if field.is_required():
            demands[section].append(key)
        else:
            offers.add(f"{section} {key} defaults to {field.get_default(call_default_factory=True)}")


def add_programs_and_settings():
    # These modules are not public. If one of them moves, look in both places.
    from rtd.cli.app import app
    from rtd.server import Config
    from rtd.sources.kinds import source_class

    add_command("rtd", typer.main.get_command(app))
    add_settings("setting", Config)
    for kind in ("postgres", "kafka"):
        add_settings(f"{kind} setting", source_class(kind).settings_type)

    package = distribution("rtd-lake")
    offers.update(f"entry point {point.group} {point.name}" for point in package.entry_points)
    offers.update(f"extra {extra}" for extra in package.metadata.get_all("Provides-Extra"))


for public_module in ("rtd", "rtd.realtime", "rtd.backend", "rtd.spark"):
    add_module(public_module)
asyncio.run(add_what_the_client_returns())
add_what_the_blocking_client_returns()
asyncio.run(add_what_the_realtime_library_returns())
add_programs_and_settings()
print(json.dumps({"offers": sorted(offers), "demands": demands}))
