"""Masks credentials in text that has no fields to go by: prose, code, URLs, XML, and JSON that is broken."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

from inferlog.agents.logs.credentials.patterns import (
    KEY_FORMS,
    MASK,
    NAME,
    WORD_START,
    compiled,
    is_credential_name,
    is_credential_value,
    pattern_set,
)
from inferlog.agents.logs.credentials.tables import credential_cells
from inferlog.schemas.calls.field_path import HEADERS
from inferlog.schemas.json_text import PastLimit
from inferlog.schemas.limits import MAX_REPLACEMENTS

_Spans = Iterator[tuple[int, int]]
_Finder = Callable[[bytes], _Spans]
_MIN_KEY_BYTES = 20

_KEY = compiled(WORD_START + rb"(%b)" % KEY_FORMS)
_PRIVATE_KEY = compiled(
    rb"(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:[\w\s:,\\/+=]|-\w)*(?:-----END [A-Z ]+-----)?)"
)
_BEARER = compiled(WORD_START + rb"(?i:bearer) +([\w.~+/=-]{7,}[\w+/=-])")
_LOGIN = compiled(rb""":\\*/\\*/([^\s/?#":]*:[^\s/?#"]+)@""")
# A password with a / ? or # that should have been escaped. After a colon, digits alone are a port.
_UNESCAPED_LOGIN = compiled(rb"""://([\w.-]+:\d*[A-Za-z][^\s"@]*)@[\w-]+\.""")
_TOKEN_LOGIN = compiled(rb"https?://([\w-]{20,})@")
_CURL_LOGIN = compiled(rb"""\bcurl(?: (?:[^\n]|\\\n)*?)? (?:-u|--user) ["']?([^\s"':]+:[^\s"'\\]+)""")
_TOKEN_OPTION = compiled(rb"--token[ =]([\w.~+/=-]{16,})")
_SIGNED_URL = compiled(rb"[?&;](?:token|sig)=([\w.%~+/=-]{16,})")
_ESCAPED_PARAMETER = compiled(rb"""([^\s&?"']*%[[:xdigit:]]{2}[^\s&"']*)""")
_NAME = compiled(rb"[\w.-]*%b_*\b" % NAME)
# What may stand between a name and its value, with a group for each way to write the value.
# A ~ stands for "no Chinese comma, semicolon or full stop here", since those end a word as a space does.
_VALUE = re.compile(
    rb"""(?x) (?:\[\]|\]|%5[dD])? (?:
        = (?P<parameter> [^\s&"'<>\\=] (?:~[^\s&"'<>\\])*+ (?: &[^\s&"'<>\\=]++ (?!=) )*+ )
      | > (?:<!\[CDATA\[)? (?P<element> [^<\n]{1,9999}? ) (?:\]\]>)? </
      | "\r\n\r\n (?P<part> [^\r\n]++ )
      | [*`]*+ \ ++ \| \ ++ (?P<cell> [^\s|]{6,}+ ) \ ++ \|
      | (?: [*`]++ | \\*+["']? \s++ value | \\*+["'] (?: \] | ,\s*+\\*+["']value\\*+["'] )? )? \ *+
        (?: => | := | :\*\* | :\ ?str\ ?= | [:=] | \xef\xbc\x9a ) \ *+ (?:
          \[?b? (?:
              " (?P<double> (?![\s),;}\]]) (?:[^"\\\n]|\\.)++ )
            | ' (?P<single> (?![\s),;}\]]) [^'\n]++ )
            | \\++" (?P<escaped> [^"\\\n]++ ) )
        | (?i:basic|token|digest|apikey) \ (?P<scheme> [\w.~+/=-]{12,}+ )
        | (?P<word> (?:~[^\s"'<>\\,}]){6,}+ ) )
      | (?: (?:[\ \t]|\\\r?\n)++ | ["'],\s*+ ) (?:
          (?P<quote> ["'] ) (?P<quoted_option> (?![\s-]) (?:(?!(?P=quote)).)++ ) (?=(?P=quote))
        | (?P<option> [^\s"'<>\\-] (?:~[^\s"'<>\\]){5,}+ ) ) )
    """.replace(b":~", rb":(?!\xef\xbc[\x8c\x9b]|\xe3\x80[\x81\x82])")
)
# A call or an index, a variable that ends an argument, or an attribute of a usual object.
_CODE = re.compile(
    rb"[A-Za-z_][\w.]*+[(\[]|[A-Za-z_.]++[,)]++$|(?:self|os|args|config|settings|process|req|request)\."
)
_DIGIT = re.compile(rb"\d")
# The name of a tensor or the columns of a table in JSON.
_COLUMNS = compiled(
    rb'"name\\*": *\\*"([^"\\]+)\\*",\s*\\*"(?:shape|data)|"(?:%b)\\*": *\[([^\]]+)'
    % "|".join(sorted(HEADERS)).encode()
)


def masked_text(text: bytes) -> tuple[bytes, int]:
    """Return the text with MASK for each credential, and their number. Raises PastLimit for too many."""
    count = 0
    for find in (*_finders_for(text), _escaped_parameters, _unread_columns):
        kept: list[bytes] = []
        at = 0
        for start, end in find(text):
            kept += text[at:start], MASK
            at, count = end, count + 1
        if kept:
            text = b"".join([*kept, text[at:]])
    return text, count


def _matches(pattern: Any, text: bytes) -> Iterator[Any]:
    matches = pattern.finditer(text)
    yield from itertools.islice(matches, MAX_REPLACEMENTS)
    if any(matches):
        raise PastLimit(f"the text is past the limit of {MAX_REPLACEMENTS} matches")


def _confirmed(pattern: Any, confirms: Callable[[bytes], object] = bool) -> tuple[Any, _Finder]:
    return pattern, lambda text: (found.span(1) for found in _matches(pattern, text) if confirms(found[1]))


def _is_token(word: bytes) -> bool:
    """Tell what follows `Bearer` in a header from what does in "bearer instruments"."""
    return len(word) >= _MIN_KEY_BYTES or bool(_DIGIT.search(word) and word.lower() != word.upper())


def _has_password(login: bytes) -> bool:
    return is_credential_value("", login.partition(b":")[2])


def _named_values(text: bytes) -> _Spans:
    """Find the values in `password=…`, `"password": "…"`, `<password>…` and their like."""
    at = 0
    for found in _matches(_NAME, text):
        name, start = found[0].decode(), found.start()
        if start < at or not is_credential_name(name) or not (after := _VALUE.match(text, found.end())):
            continue
        kind, before = after.lastgroup or "", text[max(start - 1, 0) : start]
        if kind.endswith("option") and not name.startswith("--"):
            continue
        value, at = after[kind], after.end(kind)
        if kind == "element" and before not in (b"<", b":"):
            continue
        # Outside a URL, a value without quotes may be code or prose: password=password, "Password: required".
        if (is_word := kind in ("word", "option", "cell")) or (kind == "parameter" and before not in b"?&"):
            is_code, value = kind != "option" and bool(_CODE.match(value)), value.rstrip(b",;.):")
            is_code = is_code or is_credential_name(value.decode(errors="replace"))
            if is_code or (is_word and not _DIGIT.search(value)):
                continue
        if is_credential_value(name, value):
            yield after.start(kind), after.start(kind) + len(value)


_FINDERS = (
    _confirmed(_PRIVATE_KEY, lambda block: len(block.split(b"-----")[2].strip()) >= _MIN_KEY_BYTES),
    _confirmed(_KEY, lambda key: len(key) >= _MIN_KEY_BYTES),
    _confirmed(_BEARER, _is_token),
    *(_confirmed(login, _has_password) for login in (_LOGIN, _UNESCAPED_LOGIN, _CURL_LOGIN)),
    *(_confirmed(token, _DIGIT.search) for token in (_TOKEN_LOGIN, _TOKEN_OPTION)),
    _confirmed(_SIGNED_URL),
    (_NAME, credential_cells),
    (_NAME, _named_values),
)
_matching_finders = pattern_set([pattern.pattern for pattern, _ in _FINDERS])


def _finders_for(text: bytes) -> list[_Finder]:
    """Return those whose pattern is in the text. One search for all is far quicker than one for each."""
    return [_FINDERS[number][1] for number in sorted(_matching_finders(text) or ())]


def _escaped_parameters(text: bytes) -> _Spans:
    """Find the values of a query or a form that show a credential once their percent signs are decoded."""
    for found in _matches(_ESCAPED_PARAMETER, text) if b"%" in text else ():
        decoded = unquote_to_bytes(found[1])
        if MASK not in decoded and any(any(find(decoded)) for find in _finders_for(decoded)):
            yield found.start() + found[1].find(b"=") + 1, found.end()


def _unread_columns(text: bytes) -> _Spans:
    """Find all that follows a credential's column name in broken JSON, where cells can't be told."""
    for found in _matches(_COLUMNS, text) if text.startswith((b'{"', b'[{"', b"{\n")) else ():
        names = (found[1] or found[2]).split(b'"')
        if any(is_credential_name(name.decode(errors="replace").rstrip("\\")) for name in names):
            yield found.end(), len(text)
            return
