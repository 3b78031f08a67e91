"""Lists all that users can name in one version of rtd, and finds what a later version has taken from them."""

import json
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.running import TODAY, kafka_source, run_program
from tests.support.daemon import Daemon, eventually
from tests.support.kafka import Cluster

TABLE = "/v1/tables/good"

# The labels whose values rtd chooses, so that a dashboard may select by them.
FIXED_LABELS = ("share", "state", "route", "le")

# The options of docs/tables.md, in groups that one table can have.
TABLE_OPTIONS = [
    {"bucket": "2", "bucket-key": "id", "changelog-producer": "input", "ignore-delete": "true"},
    {"deletion-vectors.enabled": "true", "deletion-vectors.bitmap64": "true", "deletion-vectors.merge-on-read": "true"},
    {"index-file-in-data-file-dir": "true", "target-file-size": "64 mb", "file.compression.zstd-level": "3"},
    *({"file.compression": codec} for codec in ("zstd", "snappy", "gzip", "lz4", "none")),
    {"metadata.stats-mode": "counts", "fields.n.stats-mode": "full", "manifest.merge-min-count": "10"},
    {"num-sorted-run.compaction-trigger": "4", "num-levels": "8", "compaction.min.file-num": "3"},
    {"compaction.max-size-amplification-percent": "100", "compaction.size-ratio": "2"},
    {"snapshot.time-retained": "2 h", "snapshot.num-retained.min": "2", "snapshot.num-retained.max": "20"},
    {"partition.default-name": "none", "partition.legacy-name": "false"},
    {"sequence.field": "n", "sequence.field.sort-order": "descending", "rtd.delete-retention": "2 d"},
    {"merge-engine": "partial-update", "partial-update.remove-record-on-delete": "true"},
    {"merge-engine": "partial-update", "fields.n.sequence-group": "note"},
    {"merge-engine": "aggregation", "aggregation.remove-record-on-delete": "true"},
    {"merge-engine": "aggregation", "fields.default-aggregate-function": "max", "fields.n.ignore-retract": "true"},
    {"merge-engine": "aggregation", "fields.note.aggregate-function": "listagg", "fields.note.list-agg-delimiter": ";"},
]


@dataclass
class Surface:
    offers: set[str]
    """One sentence for each thing that a user may rely on. A later version may only add to them."""
    demands: dict[str, list[str]]
    """For each call, command, route or protocol, what its user must supply. A later version may only ask for less."""


def breaks(older, newer):
    """Each way in which `newer` fails a user of `older`."""
    found = [f"gone: {offer}" for offer in sorted(older.offers - newer.offers)]
    for subject, demanded in older.demands.items():
        found += [f"new demand: {subject} needs {new}" for new in newer.demands.get(subject, []) if new not in demanded]
    return found


def surface_of(version, folder):
    printed = json.loads(run_program(version, "python_surface.py", cwd=folder))
    surface = Surface(set(printed["offers"]), printed["demands"])

    # Some metrics and keys show only for a source that is running, or for one that a bad record has stopped.
    with Cluster() as cluster:
        for topic, record in (("good", {"id": 1}), ("bad", b"not JSON")):
            cluster.create(topic)
            cluster.send(topic, record)
        config = folder / "rtd.toml"
        config.write_text(kafka_source("good", cluster) + kafka_source("bad", cluster))
        with Daemon(folder, "--config", config, release=None if version is TODAY else version) as daemon:
            _put_to_work(daemon.http)
            _add_routes(surface, daemon.http.get("/openapi.json").ok())
            _add_replies(surface, daemon.http)
            _add_metrics(surface, daemon.http.get("/metrics").body.decode())
            # This comes last, since a new table passes through states that would show in the metrics by chance.
            _add_table_options(surface, daemon.http)
    return surface


def _definition(options):
    columns = [{"name": "id", "type": "BIGINT"}, {"name": "n", "type": "INT"}, {"name": "note", "type": "STRING"}]
    return {"columns": columns, "primary_key": ["id"], "options": options}


def _put_to_work(http):
    """Leave a table with rows in files and in memory, and each source in its lasting state."""

    def has_settled():
        good = http.get("/v1/sources/good").ok()
        has_figures = all(good[figure] is not None for figure in ("lag_s", "backlog", "position_number"))
        return has_figures and good["state"] == "following" and http.get("/v1/sources/bad").ok()["state"] == "stopped"

    for name in ("good", "bad"):
        http.put(f"/v1/tables/{name}", json=_definition({"bucket": "1"})).ok()
    eventually(has_settled)
    http.post(f"{TABLE}/rows", json=[{"id": 2}], ack="committed").ok()
    http.post(f"{TABLE}/rows", json=[{"id": 3}]).ok()


def _without_references(value, models):
    if isinstance(value, list):
        return [_without_references(item, models) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("$ref", "").startswith("#/components/schemas/"):
        value = models[value["$ref"].rpartition("/")[2]]
    return {key: _without_references(item, models) for key, item in value.items()}


def _add_routes(surface, openapi):
    for path, operations in _without_references(openapi["paths"], openapi["components"].get("schemas")).items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            surface.offers.add(f"{route} is {operation['operationId']}, for {operation['security'] or 'anyone'}")
            demanded = surface.demands[route] = []
            for parameter in operation["parameters"]:
                surface.offers.update(_schema_facts(f"{route} parameter {parameter['name']}", parameter["schema"]))
                if parameter.get("required"):
                    demanded.append(parameter["name"])
            for media_type, body in operation.get("requestBody", {}).get("content", {}).items():
                surface.offers.update(_schema_facts(f"{route} takes {media_type} ", body["schema"]))
                demanded += body["schema"].get("required", [])
            # A WebSocket's route succeeds with 101, which has no body. Any other does with 200, and a job's also 202.
            for status in operation["responses"].keys() - {"default"}:
                reply = operation["responses"][status]
                surface.offers.add(f"{route} succeeds with {status}")
                surface.offers.update(f"{route} gives the header {header}" for header in reply.get("headers", ()))
                for media_type, body in reply.get("content", {}).items():
                    surface.offers.update(_schema_facts(f"{route} gives {media_type} ", body["schema"]))


def _schema_facts(place, schema):
    yield place.strip()
    types = schema.get("type", [])
    for name in [types] if isinstance(types, str) else types:
        yield f"{place} may be of type {name}"
    for value in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield f"{place} may be {value}"
    for key, child in schema.get("properties", {}).items():
        yield from _schema_facts(f"{place}.{key}", child)
    for child in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            yield from _schema_facts(f"{place}[]", child)
    for child in (*schema.get("oneOf", ()), *schema.get("anyOf", ())):
        yield from _schema_facts(place, child)


def _add_replies(surface, http):
    """Real replies have keys that the OpenAPI description leaves out."""
    for path in (TABLE, f"{TABLE}/snapshots", "/v1/tables", "/v1/status", "/v1/sources", "/readyz", "/healthz"):
        surface.offers.update(_key_paths(f"GET {path} replies ", http.get(path).ok()))


def _key_paths(place, value):
    if isinstance(value, list):
        for item in value:
            yield from _key_paths(f"{place}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{place}.{key}"
            yield from _key_paths(f"{place}.{key}", item)


def _add_table_options(surface, http):
    for number, options in enumerate(TABLE_OPTIONS):
        if http.put(f"/v1/tables/options_{number}", json=_definition(options)).status == 200:
            surface.offers.add(f"table options {options}")


def _add_metrics(surface, text):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            surface.offers.add(f"{family.type} {sample.name}{{{', '.join(sorted(sample.labels))}}}")
            for label in sample.labels.keys() & FIXED_LABELS:
                surface.offers.add(f"{family.type} {sample.name} has {label}={sample.labels[label]}")
