"""Reading a table as pyiceberg does, by its folder and without a daemon."""

from pyiceberg.table import StaticTable


def iceberg_table(folder, properties=None):
    """`folder` is the Paimon table's. `properties` are pyiceberg's, such as `s3.endpoint`."""
    return StaticTable.from_metadata(f"{folder}/iceberg", properties or {})


def named_files(table):
    """The URL of every file that any snapshot of a pyiceberg table needs."""
    urls = set()
    for snapshot in table.snapshots():
        urls.add(snapshot.manifest_list)
        for manifest in snapshot.manifests(table.io):
            if manifest.manifest_path not in urls:
                urls.add(manifest.manifest_path)
                urls.update(entry.data_file.file_path for entry in manifest.fetch_manifest_entry(table.io))
    return urls
