"""Tables as people save them, read into numbers, categories and dates, and written back."""

from cardcp.tables.dialect import Dialect
from cardcp.tables.kinds import Kind
from cardcp.tables.levels import Levels
from cardcp.tables.reading import Reading, interpret, read_table, stream_table
from cardcp.tables.writer import writing

__all__ = [
    "Dialect",
    "Kind",
    "Levels",
    "Reading",
    "interpret",
    "read_table",
    "stream_table",
    "writing",
]
