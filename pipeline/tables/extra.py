"""What can be known of tables without the libraries that only they need."""

from importlib.util import find_spec

from inferlog.pipeline.errors import SetupError

TABLES = "tables"  # their folder in a store


def has_extra() -> bool:
    return all(map(find_spec, ("deltalake", "duckdb", "pyarrow")))


def require_extra() -> None:
    if not has_extra():
        raise SetupError("tables need more libraries: pip install 'inferlog[tables]'")
