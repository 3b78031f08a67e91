"""The engine runs tables: it makes writes durable, serves reads, commits snapshots and keeps the files in shape.

Each table is a log-structured merge tree. Its write-ahead log is in `rtd.wal`, its memtables are in `rtd.realtime`,
and its files and snapshots are in `rtd.lake`. This package has the tasks that drive those three.

To follow one upsert from its caller to its snapshot, read these modules in order:

1. `table`: `Table.write` checks the rows, reserves their memory, and posts a `Write` to the table's mailbox.
2. `commands`: that mailbox, and everything that can be posted to it.
3. `dispatcher`: takes each command out of the mailbox. It claims the table if it must, and hands the write on.
4. `pipeline`: gives the rows their offsets, syncs them to the log, makes them readable through
   `RealtimeWriter.apply`, and acknowledges the write. `ledger` is how it recognises a retry.
5. `committer`: some seconds later, has the writer flush the memtables and commit their files, and trims the log.

These say when a table is served, and by whom:

- `engine`: opens, creates and drops tables. `settings` has what it is told, and `defaults` what a new table gets.
- `lifecycle` and `running`: the states of one table, and the task that moves it through them.
- `session`: one stretch of service between two restarts, which begins by replaying the log.
- `ownership`: which daemon may write a table. `watcher` polls storage for what others have done to it.

These change a whole table, through `rtd.staging`:

- `table_jobs`: what callers can ask for. `jobs` has each job's task and progress.
- `swapping`: how a job catches up with the writes, and takes effect. `staged_replace` takes rows in many requests.
- `reload`: a source's new copy of a table, with other columns or another key.
- `purge`: erasing deleted rows. `retention`: expiring old partitions and rows.
- `scheduler`: runs retention and automatic tags when time makes them due.

These make SQL's changes:

- `edits`: inserts and revisions, and how a revision is tried again. `gathering` takes their rows in pieces.
- `exactness`: whether a revision can be a plain write. `staged_edit` is the job of an edit that cannot.
- `conflicts`: whether anything is in a revision's way. `hold` keeps writes out of the way of one that must finish.
- `filling`: the first rows of a table that does not exist yet.

The rest can be read in any order:

- `upkeep` compacts, expires snapshots and removes orphans. `pacer` spreads the jobs of many tables over time.
- `publisher` shows each commit to Iceberg's readers, through `rtd.iceberg`. `publishable` refuses the alters and
  swaps that would leave it with files that they misread.
- `lookups` batches small lookups, and `feed` serves the followers of a table's changes.
- `tags` makes and removes tags. `evolution` alters a table to fit the rows that are about to be written.
- `standing` is what a source asks of a table, to learn whether anyone else has changed it.
- `roster` knows which tables there are, and `directory` gives their schemas and sizes without starting them.
- `monitor` collects a table's counters and problems, and `reporting` presents them.

An *offset* counts the rows that have been written to a table. The *watermark* is the offset at which the acknowledged
rows end. A *lift* is the compaction that moves a commit's files out of level 0, where other engines may not look.
"""

from rtd.engine.commands import OffsetMovedError, WriteResult
from rtd.engine.engine import Engine, open_engine
from rtd.engine.reload import Reload
from rtd.engine.reporting import KnownTable, TableStatistics
from rtd.engine.settings import EngineSettings
from rtd.engine.standing import Standing
from rtd.engine.table import Table

__all__ = [
    "Engine",
    "EngineSettings",
    "KnownTable",
    "OffsetMovedError",
    "Reload",
    "Standing",
    "Table",
    "TableStatistics",
    "WriteResult",
    "open_engine",
]
