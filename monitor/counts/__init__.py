"""Additive counts that replace the source rows: the tables, their history by day, and the cache that holds them."""

from monitor.counts.history import Counts, CountsChange, Layout
from monitor.counts.tables import UNLABELLED, CountTables, Table, aggregate_table, cache_per_day
from monitor.stats.grid import NO_BIN, Grid

__all__ = [
    "NO_BIN",
    "UNLABELLED",
    "CountTables",
    "Counts",
    "CountsChange",
    "Grid",
    "Layout",
    "Table",
    "aggregate_table",
    "cache_per_day",
]
