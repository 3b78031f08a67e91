"""Every public name, parameter, flag, route, metric and setting of a release remains."""

import shutil

import pytest

from tests.compatibility.running import TODAY
from tests.compatibility.surface import TABLE_OPTIONS, breaks, surface_of
from tests.support.releases import RELEASES, Release, install

pytestmark = pytest.mark.compatibility

# Files of the first release, a text in them, what replaces the text, and a break that must then be reported.
EDITS = [
    ("__init__.py", '    "TooLargeError",\n', "", "gone: rtd.TooLargeError"),
    ("errors.py", "(RtdError, LookupError)", "(RtdError)", "gone: rtd.NotFoundError is caught as LookupError"),
    ("client/table.py", "rows_max", "batch_rows", "gone: rtd.Table.writer() takes rows_max by keyword"),
    ("client/table.py", "float = 0.1", "float = 0.2", "gone: rtd.Table.writer() defaults delay_s to 0.1"),
    (
        "client/database.py",
        "drop_table(self, ",
        "drop_table(self, *, ",
        "gone: rtd.Database.drop_table() takes name at position 0",
    ),
    ("client/table.py", "def check(self)", "def check(self, depth)", "new demand: rtd.Table.check() needs depth"),
    ("client/writer.py", "unsent", "pending", "gone: rtd.Table.writer().unsent"),
    ("client/blocking.py", "    flush = ", "    drain = ", "gone: blocking Table.writer().flush"),
    ("realtime/scan.py", "def splits", "def parts", "gone: rtd.realtime.ScanPlan.splits"),
    ("**/*.py", "durable_offsets", "ends", "gone: rtd.realtime.RealtimeContext.durable_offsets"),
    (
        "realtime/store.py",
        "def view(self)",
        "def view(self, at=0)",
        "new demand: rtd.realtime.RealtimeStore.view() needs at",
    ),
    ("backend.py", "def delete", "def remove", "new demand: rtd.backend.Backend needs remove"),
    ("spark/__init__.py", "register(spark:", "register(session:", "gone: rtd.spark.register() takes spark by keyword"),
    ("cli/app.py", "    tables.takeover,\n", "", "gone: command `rtd takeover`"),
    ("cli/formats.py", '"jsonl"', '"ndjson"', "gone: `rtd scan` --format accepts jsonl"),
    ("cli/logs.py", "    offsets:", "    places:", "gone: `rtd log export` --no-offsets takes no value"),
    ("server/config.py", "allow_open", "is_open", "gone: setting allow_open"),
    ("sources/postgres/settings.py", "    password:", "    secret:", "gone: postgres setting password"),
    ("server/status_routes.py", '"/status.css"', '"/style.css"', "gone: GET /status.css is page_style, for anyone"),
    ("server/source_routes.py", '"force"', '"hard"', "gone: DELETE /v1/sources/{source} parameter force"),
    ("server/status_routes.py", '"cache":', '"cached":', "gone: GET /v1/status replies .memory.cache"),
    ("server/metrics.py", '"data_files"', '"files"', "gone: gauge rtd_data_files{table}"),
    ("server/source_metrics.py", '"source", "error"', '"source", "why"', "gone: gauge rtd_source_error{error, source}"),
    ("format/options.py", "rtd.delete-retention", "rtd.keep", f"gone: table options {TABLE_OPTIONS[13]}"),
]


class EditedRelease(Release):
    """A release that imports `rtd` from its working directory."""

    def environment(self, variables=None):
        return super().environment(variables) | {"PYTHONPATH": "."}


@pytest.fixture(scope="module")
def surfaces(tmp_path_factory):
    """Gives the surface of a version, and lists each only once."""
    known = {}

    def get(version):
        if version not in known:
            known[version] = surface_of(version, tmp_path_factory.mktemp("surface"))
        return known[version]

    return get


def test_all_that_a_release_offers_remains(release, surfaces):
    found = breaks(surfaces(release), surfaces(TODAY))
    assert not found, "\n".join(found)


def test_every_listed_table_option_is_accepted(surfaces):
    assert {f"table options {options}" for options in TABLE_OPTIONS} <= surfaces(TODAY).offers


def test_each_kind_of_break_is_reported(surfaces, tmp_path):
    first = install(RELEASES[0])
    shutil.copytree(first.source / "rtd", tmp_path / "rtd")
    for pattern, old, new, _ in EDITS:
        for file in (tmp_path / "rtd").glob(pattern):
            file.write_text(file.read_text().replace(old, new))

    found = breaks(surfaces(first), surface_of(EditedRelease(first.commit, first.folder), tmp_path))
    assert [report for *_, report in EDITS if report not in found] == []
