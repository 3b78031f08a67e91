"""What a scan read and skipped."""

from dataclasses import dataclass, field


@dataclass
class SourceReport:
    """What a scan did in one source of rows. A part is a row group of a file, or a batch in memory."""

    files_read: int = 0
    files_skipped: int = 0
    parts_read: int = 0
    parts_skipped: int = 0
    rows_read: int = 0
    rows_passed: int = 0
    """The rows left after deletion vectors and whatever part of the filter was pushed into this source."""

    def count_parts(self, parts: int, rows_read: int, rows_passed: int) -> None:
        self.parts_read += parts
        self.rows_read += rows_read
        self.rows_passed += rows_passed


@dataclass
class ScanReport:
    """What a scan read and skipped. The scan's jobs add to it, all on the event loop."""

    buckets_read: int = 0
    buckets_skipped: int = 0
    upper_levels: SourceReport = field(default_factory=SourceReport)
    level_0: SourceReport = field(default_factory=SourceReport)
    memory: SourceReport = field(default_factory=SourceReport)

    def of_level(self, level: int) -> SourceReport:
        return self.upper_levels if level else self.level_0
