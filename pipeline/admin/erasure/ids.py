"""The file that `erase --ids` takes."""

import csv
import io
import re

from inferlog.pipeline.errors import SetupError


def read_ids(data: bytes, name: str) -> list[str]:
    """One column, as a spreadsheet or `query --format csv` saves it. No message quotes a value."""
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text, newline=""))]
    except (UnicodeDecodeError, csv.Error):
        raise SetupError(f"{name} is not text in UTF-8, with one id per line") from None
    if "\0" in text:
        raise SetupError(f"{name} is not text in UTF-8, with one id per line")
    # Empty cells to the right leave their separators behind.
    values = [value for row in rows if row and (value := row[0].rstrip("; \t\x1a"))]
    if any(any(row[1:]) for row in rows) or any(re.search("[;\t]", value) for value in values):
        raise SetupError(
            f"{name} has several columns; keep only the ids. "
            "Quote one that has a comma, and give one with a semicolon or a tab as --where id=VALUE."
        )
    header = next((at for at, value in enumerate(values[:10]) if value.lower() == "id"), None)
    if header:
        raise SetupError(f"{name} has lines above its header `id`; remove them, or the header")
    if any(re.fullmatch(r"[0-9]+[.,]0|[0-9][.,][0-9]+[Ee]\+[0-9]+", value) for value in values):
        raise SetupError(
            f"{name} has ids that were saved as fractions, like 12.0 or 1.2E+17; save the column as text. "
            "Give one that really is so as --where id=VALUE."
        )
    # `query` guards text that a spreadsheet would run.
    return [re.sub("^'(?=[=@+-])", "", value) for value in values[header is not None :]]
