"""PostgreSQL's protocol, so that its drivers and tools can read and write rtd's tables."""
