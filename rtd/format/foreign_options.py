"""What rtd makes of each option that it does not honour, in a table that another engine created.

The lists name every option of Java Paimon's `CoreOptions`, `FlinkConnectorOptions` and `IcebergOptions` that
`TableOptions` may leave unread. An entry such as `branch=main` gives the values, between bars, at which the option does
nothing and so is harmless. In `fields.*.distinct` the star stands for a column.

Java ignores an option that it does not know, so rtd reads such a table too. But the option may come from a later
version, so it is never taken for harmless.
"""

import re
from enum import Enum, auto


class Effect(Enum):
    CHANGES_FILES = auto()
    """Refused. The files that were written under it stay unreadable after it is reset."""
    CHANGES_READS = auto()
    """Refused, since Java's batch read gives other rows than those of the latest snapshot as rtd merges them."""
    BINDS_WRITERS = auto()
    """Read-only, since a writer that ignored it would store wrong rows, or break what other readers rely on."""
    ASKS_FOR_WORK = auto()
    """Written with a warning. The rows are right, but something that the option asks for is not done."""
    HARMLESS = auto()
    """It tunes another engine's jobs, or matters only together with an option of the kinds above."""
    UNKNOWN_TUNING = auto()
    """Written with a warning. Java does not know it, but it belongs to a family that tunes other engines."""
    UNKNOWN = auto()
    """Read-only, with a warning."""


_CHANGES_FILES = """
    data-evolution.enabled=false data-file.path-directory pk-clustering-override=false sequence.snapshot-ordering=false
    primary-key.nullable=false fields.*.map.storage-layout=default blob-field blob-descriptor-field
    blob.stored-descriptor-fields blob-view-field vector-field
    """
_CHANGES_READS = """
    type=table|materialized-table branch=main scan.primary-branch scan.fallback-branch chain-table.enabled=false
    query-auth.enabled=false scan.mode=default|latest|latest-full|full log.scan=default|latest|latest-full|full
    scan.snapshot-id scan.tag-name scan.version scan.timestamp scan.timestamp-millis log.scan.timestamp-millis
    scan.watermark scan.creation-time-millis scan.file-creation-time-millis scan.bucket batch-scan-mode=none
    incremental-between incremental-between-timestamp incremental-to-auto-tag key-value.sequence_number.enabled=false
    partial-update.remove-record-on-sequence-group fields.*.distinct=false fields.*.default-value
    """
_BINDS_WRITERS = """
    rowkind.field ignore-update-before=false force-lookup=false write.sequence-number-init-mode=scan
    row-tracking.enabled=false clustering.incremental=false file.format.per.level vector.file.format
    data-file.external-paths data-file.external-paths.strategy=none variant.shreddingSchema
    variant.inferShreddingSchema=false changelog.num-retained.min changelog.num-retained.max changelog.time-retained
    pk-vector.index.columns pk-btree.index.columns pk-bitmap.index.columns pk-multivalue.index.columns
    pk-full-text.index.columns metastore.partitioned-table=false metastore.tag-to-partition
    metadata.iceberg.storage=disabled materialized-table.definition-query
    """
_ASKS_FOR_WORK = """
    write-only=false write.compaction-skip=false full-compaction.delta-commits changelog-producer.compaction-interval
    compaction.optimization-interval commit.callbacks commit.custom-listeners partition.idle-time-to-done
    partition.end-input-to-done=false scan.partitions delete.force-produce-changelog=false
    """
_HARMLESS = """
    add-column-before-partition aggregation.remove-record-on-delete alter-column-null-to-not-null.disabled
    async-file-write auto-create blob-as-descriptor blob-compaction.enabled blob-descriptor.source-table
    blob-view.resolve.enabled blob-write-null-on-fetch-failure blob-write-null-on-missing-file blob.copy-buffer-size
    blob.split-by-file-size blob.target-file-size bucket-append-ordered cache-page-size chain-table.chain-partition-keys
    chain-table.split.key-range-enabled chain-table.streaming.merge-snapshot changelog-file.compression
    changelog-file.format changelog-file.prefix changelog-file.stats-mode changelog-producer.lookup-wait
    changelog-producer.row-deduplicate changelog-producer.row-deduplicate-ignore-fields changelog.precommit-compact
    changelog.precommit-compact.buffer-size changelog.precommit-compact.thread-num clustering.columns
    clustering.history-partition.idle-to-full-sort clustering.history-partition.limit clustering.incremental.mode
    clustering.incremental.optimize-write clustering.strategy comment commit.discard-duplicate-files
    commit.force-compact commit.force-create-snapshot commit.max-retries commit.max-retry-wait commit.min-retry-wait
    commit.strict-mode.last-safe-snapshot commit.timeout commit.user-prefix compaction.bucket-distribution-strategy
    compaction.delete-ratio-threshold compaction.file-num-limit compaction.force-rewrite-all-files
    compaction.force-up-level-0 compaction.incremental-size-threshold compaction.offpeak-ratio
    compaction.offpeak.end.hour compaction.offpeak.start.hour compaction.skip-expired-partitions
    compaction.small-file-ratio compaction.total-size-threshold connector consumer-id consumer.changelog-only
    consumer.expiration-time consumer.ignore-progress consumer.mode continuous.discovery-interval
    cross-partition-upsert.bootstrap-parallelism cross-partition-upsert.index-ttl
    data-evolution.compaction.rewrite-row-ids data-evolution.merge-into.file-pruning
    data-evolution.merge-into.source-persist data-evolution.reassign.skip-contiguous-row-count
    data-evolution.row-id-conflict-rewrite.max-size data-evolution.row-sidecar.enabled
    data-evolution.row-sidecar.max-selected-rows data-evolution.row-sidecar.max-selection-ratio
    data-file.external-paths.specific-fs data-file.external-paths.weights data-file.prefix data-file.thin-mode
    delete-file.thread-num deletion-vector.index-file.target-size
    deletion-vectors.modifiable disable-explicit-type-casting dynamic-bucket.assigner-parallelism
    dynamic-bucket.initial-buckets dynamic-bucket.max-buckets dynamic-bucket.target-row-num dynamic-partition-overwrite
    end-input.check-partition-expire end-input.watermark fields.*.count-limit
    fields.*.map.shared-shredding.column-placement-policy fields.*.map.shared-shredding.max-columns fields.*.nested-key
    fields.*.nested-key-null-strategy fields.*.nested-sequence-field fields.*.pk-bitmap.index.options
    fields.*.pk-btree.index.options fields.*.pk-full-text.index.options fields.*.pk-multivalue.index.options
    fields.*.pk-vector.distance.metric fields.*.pk-vector.index.options fields.*.pk-vector.index.type fields.*.ts-field
    file-operation.thread-num file-reader-async-threshold file.block-size file.compression.per.level
    file.suffix.include.compression filesystem.job-level-settings.enabled format-table.commit-hive-sync-url
    format-table.file.compression format-table.implementation format-table.partition-path-only-value
    format-table.scan.list-parallelism full-text-index.search-mode global-index.build.max-parallelism
    global-index.build.max-shard global-index.column-update-action global-index.enabled global-index.external-path
    global-index.row-count-per-shard global-index.search-mode global-index.thread-num incremental-between-scan-mode
    incremental-between-tag-to-snapshot local-kv-db.block-size local-merge-buffer-size local-sort.max-num-file-handles
    log.scan.remove-normalize lookup-compact lookup-compact.max-interval lookup-wait lookup.async
    lookup.async-thread-number lookup.blob-as-descriptor lookup.bootstrap-parallelism lookup.cache
    lookup.cache-file-retention lookup.cache-max-disk-size lookup.cache-max-memory-size lookup.cache-rows
    lookup.cache-spill-compression lookup.cache.bloom.filter.enabled lookup.cache.bloom.filter.fpp
    lookup.cache.high-priority-pool-ratio lookup.continuous.discovery-interval lookup.dynamic-partition
    lookup.dynamic-partition.refresh-interval lookup.dynamic-partition.refresh.async lookup.hash-load-factor
    lookup.merge-buffer-size lookup.merge-records-threshold lookup.refresh.async
    lookup.refresh.async.pending-snapshot-count lookup.refresh.full-load-threshold lookup.refresh.time-periods-blacklist
    lookup.remote-file.enabled lookup.remote-file.level-threshold manifest-sort.enabled manifest-sort.max-rewrite-size
    manifest-sort.partition-field manifest.compression manifest.delete-file-drop-stats
    manifest.full-compaction-threshold-size manifest.merge-optimize.enabled manifest.target-file-size
    materialized-table.interval-freshness materialized-table.interval-freshness.time-unit
    materialized-table.logical-refresh-mode materialized-table.refresh-handler-bytes
    materialized-table.refresh-handler-description materialized-table.refresh-mode materialized-table.refresh-status
    metadata.iceberg.compaction.max.file-num metadata.iceberg.compaction.min.file-num metadata.iceberg.database
    metadata.iceberg.delete-after-commit.enabled metadata.iceberg.format-version metadata.iceberg.glue.skip-archive
    metadata.iceberg.hadoop-conf-dir metadata.iceberg.hive-client-class metadata.iceberg.hive-conf-dir
    metadata.iceberg.hive-skip-update-stats metadata.iceberg.manifest-compression
    metadata.iceberg.manifest-legacy-version metadata.iceberg.previous-versions-max metadata.iceberg.storage-location
    metadata.iceberg.table metadata.iceberg.uri metadata.stats-dense-store metadata.stats-keep-first-n-columns
    metadata.stats-mode.per.level metastore.tag-to-partition.preview num-sorted-run.stop-trigger overwrite-upgrade owner
    page-size partial-update.remove-record-on-delete partition partition.idle-time-to-report-statistic
    partition.mark-done-action partition.mark-done-action.custom.class partition.mark-done-action.http.params
    partition.mark-done-action.http.url partition.mark-done-action.mode partition.mark-done.recover-from-state
    partition.sink-strategy partition.time-interval partition.timestamp-format.strict path
    postpone.batch-write-fixed-bucket postpone.batch-write-fixed-bucket.max-parallelism
    postpone.batch-write-fixed-bucket.rescale-load-factor postpone.default-bucket-num postpone.merge-on-read
    postpone.target-row-num-per-bucket postpone.target-size-per-bucket precommit-compact primary-key provider
    read.batch-size read.shuffle-bucket-with-partition row-tracking.partition-group-on-commit scalar-index.search-mode
    scan.bounded scan.bounded.watermark scan.dedicated-split-generation scan.fallback-branch.read-fail-fast
    scan.fallback-delta-branch scan.fallback-snapshot-branch scan.ignore-corrupt-files scan.ignore-lost-files
    scan.infer-parallelism scan.infer-parallelism.max scan.manifest.parallelism scan.max-snapshot.count
    scan.max-splits-per-task scan.parallelism scan.plan-auto-tag-for-read.time-retained scan.plan-sort-partition
    scan.remove-normalize scan.split-enumerator.batch-size scan.split-enumerator.mode scan.watermark.alignment.group
    scan.watermark.alignment.max-drift scan.watermark.alignment.update-interval scan.watermark.emit.strategy
    scan.watermark.idle-timeout sink.clustering.by-columns sink.clustering.sample-factor sink.clustering.sort-in-cluster
    sink.clustering.strategy sink.committer-cpu sink.committer-memory sink.committer-operator-chaining
    sink.coordinator-commit.enabled sink.cross-partition.managed-memory sink.key-only-deletes.enabled
    sink.managed.writer-buffer-memory sink.operator-uid.suffix sink.parallelism sink.savepoint.auto-tag
    sink.use-managed-memory-allocator sink.watermark-time-zone sink.writer-coordinator.cache-expire-after-access
    sink.writer-coordinator.cache-memory sink.writer-coordinator.cache-soft-values sink.writer-coordinator.enabled
    sink.writer-coordinator.page-size sink.writer-coordinator.prefetch-manifests sink.writer-cpu sink.writer-memory
    sink.writer-refresh-detectors snapshot.clean-empty-directories snapshot.expire.clean-empty-directories
    snapshot.expire.execution-mode snapshot.expire.limit snapshot.ignore-empty-commit snapshot.watermark-idle-timeout
    sort-compaction.local-sample.magnification sort-compaction.range-strategy sort-engine sort-spill-buffer-size
    sort-spill-threshold source.checkpoint-align.enabled source.checkpoint-align.timeout source.operator-uid.suffix
    source.split.open-file-cost source.split.target-size spill-compression spill-compression.zstd-level stream-scan-mode
    streaming-read-append-overwrite streaming-read-overwrite streaming-read.shuffle-bucket-with-partition
    streaming.read.snapshot.delay table-read.sequence-number.enabled tag.batch.customized-name target-file-row-num
    unaware-bucket.compaction.parallelism unaware-bucket.no-shuffle variant.shredding.adaptive.maxInferBufferRow
    variant.shredding.adaptive.retentionRatio variant.shredding.inferenceMode variant.shredding.maxInferBufferRow
    variant.shredding.maxSchemaDepth variant.shredding.maxSchemaWidth variant.shredding.minFieldCardinalityRatio
    vector-index.search-mode vector-search.distribute.enabled vector-search.lateral-join.batch-size
    vector.target-file-size visibility-callback.check-interval visibility-callback.enabled visibility-callback.timeout
    write-buffer-for-append write-buffer-size write-buffer-spill.max-disk-size write-buffer-spillable
    write-max-writers-to-spill write.batch-memory write.batch-size zorder.var-length-contribution
    """
# The names in these families are open-ended. They configure a file format, an index or a callback, or they hold the
# computed columns and watermarks of Flink.
_HARMLESS_FAMILIES = re.compile(r"(parquet|orc|avro|file-index|schema|blob-descriptor|(commit|tag)\.callback)\..+")
_TUNING_FAMILIES = re.compile(
    r"(sink|scan|source|read|streaming-read|continuous|consumer|lookup|local-sort|local-merge|sort|spill|cache"
    r"|write-buffer|write-manifest|compaction|commit|full-compaction|num-sorted-run|file-index|parquet|orc|manifest"
    r"|snapshot\.expire|metadata\.stats|tag|dynamic-bucket|dynamic-partition)[.-].*"
)

_LISTED = {
    name: (effect, idle_values.split("|"))
    for effect, entries in (
        (Effect.CHANGES_FILES, _CHANGES_FILES),
        (Effect.CHANGES_READS, _CHANGES_READS),
        (Effect.BINDS_WRITERS, _BINDS_WRITERS),
        (Effect.ASKS_FOR_WORK, _ASKS_FOR_WORK),
        (Effect.HARMLESS, _HARMLESS),
    )
    for name, _, idle_values in (entry.partition("=") for entry in entries.split())
}
_FIELD_SUFFIXES = [name.removeprefix("fields.*") for name in _LISTED if name.startswith("fields.*")]


def column_of(key: str) -> str | None:
    """The column in an option `fields.<name>.<suffix>`, whether rtd honours it or not. Both parts may hold dots."""
    if not key.startswith("fields."):
        return None
    rest = key.removeprefix("fields.")
    listed = (rest.removesuffix(suffix) for suffix in _FIELD_SUFFIXES if rest.endswith(suffix))
    return next(listed, rest.rpartition(".")[0])


def effect_of(key: str, value: str) -> Effect:
    """What follows from an option that rtd does not honour. A listed name goes before the family that it is in."""
    column = column_of(key)
    name = key.replace(f"fields.{column}", "fields.*", 1) if column else key
    if name in _LISTED:
        effect, idle_values = _LISTED[name]
        return Effect.HARMLESS if value.lower() in idle_values else effect
    if _HARMLESS_FAMILIES.fullmatch(key):
        return Effect.HARMLESS
    return Effect.UNKNOWN_TUNING if _TUNING_FAMILIES.fullmatch(key) else Effect.UNKNOWN
