"""A PostgreSQL mirror against PostgreSQL's own rates. docs/performance.md has the method."""
