"""Finds the cells of a credential's column in a CSV or Markdown table that is part of a text."""

import re
from collections.abc import Iterator

from inferlog.agents.logs.credentials.patterns import is_credential_name, is_credential_value
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_CELLS

_Span = tuple[int, int]
# A line of names alone. Markdown's begins with a bar, and has a line of dashes below it.
_HEADER = re.compile(
    rb"""(?mx) ^ (?: \xef\xbb\xbf )? (?:
        (?P<csv> "?\w[\w\ .-]*+"? (?P<separator> [,;\t|] ) (?: "?\w[\w\ .-]*+"? (?P=separator)? )++ ) \r?\n
      | (?P<markdown> \ *+ \| [^\n]*+ ) \n \ *+ \| [\ :]*+ - [\ :|-]*+ \r?\n )"""
)
_CELLS = {
    separator: re.compile(rb'(?:"(?:[^"]|"")*+")?+[^%b\r\n]*+' % separator)
    for separator in (b",", b";", b"\t", b"|")
}
_LINE_END = re.compile(rb"\r*+\n?(?P<empty_lines>(?:[ \t]*+\r?\n)++)?")
_PROSE = re.compile(rb" +\S+ +\S")  # what follows a comma in a sentence
_PADDING = b' "`*'


def credential_cells(text: bytes) -> Iterator[_Span]:
    """Yield the start and the end of each value below a header such as `user,password`."""
    at, most_cells = 0, sum(map(text.count, (*_CELLS, b"\n")))
    while header := _HEADER.search(text, at):
        at, separator = header.end(), header["separator"] or b"|"
        head = (header["csv"] or header["markdown"]).split(separator)
        names = [name.strip(_PADDING).decode(errors="replace") for name in head]
        if not (columns := {number: name for number, name in enumerate(names) if is_credential_name(name)}):
            continue
        if most_cells > MAX_CELLS:
            raise PastLimit(f"the text is past the limit of {MAX_CELLS} cells")
        first = min(columns)
        for cells in _rows(text, at, separator, len(names) if header["csv"] else None):
            is_shifted = len(cells) > len(names)  # by a separator that should have been quoted
            for number, (start, end) in enumerate(cells[first:], first):
                is_prose = header["csv"] and _PROSE.match(text, start, end)
                if (number in columns or is_shifted) and not is_prose:
                    value = text[start:end].strip(_PADDING)
                    if is_credential_value(columns.get(number, ""), value):
                        yield (start := text.index(value, start)), start + len(value)
            at = cells[-1][1]


def _rows(text: bytes, at: int, separator: bytes, width: int | None) -> Iterator[list[_Span]]:
    """Yield each row's cells, up to a code fence, or an empty line after which no row of this width comes."""
    is_after_gap = False
    while at < len(text) and not text.startswith(b"```", at):
        cells: list[_Span] = []
        while not cells or text.startswith(separator, at):
            cell = _CELLS[separator].match(text, at + bool(cells))
            assert cell
            cells.append(cell.span())
            at = cell.end()
        if is_after_gap and (len(cells) != width or text.startswith(b" ", cells[-1][0])):
            return
        if len(cells) > 1:
            yield cells
        end = _LINE_END.match(text, at)
        assert end
        at, is_after_gap = end.end(), bool(end["empty_lines"])
