"""The queue and the record, in SQLite."""
