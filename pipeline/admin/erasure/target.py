"""What is to be erased, and how it is recognised."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import quote, quote_plus, unquote_plus

import msgspec

from inferlog.agents.logs.redaction import pseudonymiser
from inferlog.pipeline.errors import SetupError
from inferlog.schemas.calls.body import REQUEST, Body, decode_members, decode_value, encode, flattened
from inferlog.schemas.calls.call import Call
from inferlog.schemas.calls.field_path import ANYWHERE, UNREADABLE, FieldSearch, column_name
from inferlog.schemas.calls.text import named_values
from inferlog.schemas.files.log_line import Row

_FEW = 32  # values that are worth searching for one by one
DISTINCT = 6  # a shorter value turns up by chance
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?")
_PLAIN_KEY = re.compile(r"[^\W\d][\w -]{0,63}")
_RUNS = bytes(byte if bytes([byte]).isalnum() else ord(" ") for byte in range(256))
_WHOLE = rb"(?<![A-Za-z0-9_])(?<![A-Za-z0-9][.-])%b(?![A-Za-z0-9_]|[.-][A-Za-z0-9])"
_ESCAPED_SPACE = re.compile(rb"\\[nrt]")


def _number_spellings(text: str) -> set[str]:
    """Return the usual ways to write a number. A pseudonym is made from whichever of them the caller sent."""
    number = Decimal(text)
    as_in_java = re.sub(r"^(-?\d)E", r"\1.0E", f"{number.normalize():E}").replace("E+", "E")
    spellings = {repr(float(number)), as_in_java, *(f"{number:.{places}f}" for places in range(7))}
    return {one for one in spellings if Decimal(one) == number}


def _folded(text: str) -> str:
    return text.strip().casefold()


class Target:
    """The rows to erase: those whose field has one of the values, or the pseudonym of one."""

    def __init__(
        self, field: str, values: Iterable[str], hmac_key: bytes, rows_from: Collection[str] = ()
    ) -> None:
        self.field, self.values, self.has_key = field, set(values), bool(hmac_key)
        self.rows_from = tuple(rows_from)
        if not field or field.startswith("$.") or field in ("request", "outputs", "tags"):
            raise SetupError("the field must be id, or a path such as request.user.id")
        if any(re.search("[\ud800-\udfff]", value) for value in self.values):
            raise SetupError("a value is not text in UTF-8")
        self._search = FieldSearch([(field, field)], rows_from, in_rows=True)
        anywhere = ANYWHERE + re.sub(r"(?i)^(request\.|outputs\.|tags\.|\*\*\.)", "", field)
        self._wide_search = FieldSearch([(anywhere, field)], rows_from, in_rows=True)
        pseudonym = pseudonymiser(hmac_key)
        # Each value as the user gave it, by the forms that it can have in a row.
        self._forms: dict[Any, str] = {
            pseudonym(spelling.encode()): value
            for value in (self.values if hmac_key else ())
            for spelling in {value, *(_number_spellings(value) if _NUMBER.fullmatch(value) else ())}
        }
        self._forms |= {value: value for value in self.values}
        self.texts: set[str] = set(self._forms)
        self._forms |= {decode_value(value): value for value in self.values if _NUMBER.fullmatch(value)}
        self.unseen = set(self.values)  # that `is_value` has not met
        # 42.0 may be spelled 42, and 1.50 as 1.5.
        self.stems = {
            text.rstrip("0").rstrip(".") if _NUMBER.fullmatch(text) and "." in text else text
            for text in self.texts
        }
        in_urls = {quoted(stem, safe="") for stem in self.stems for quoted in (quote, quote_plus)}
        stems = self.stems | in_urls
        self.needles = [stem.encode() for stem in stems] if len(self.stems) <= _FEW else None
        # Bytes change their case only in ASCII.
        cased = {
            one.encode().lower() for stem in stems for one in (stem, stem.lower(), stem.upper(), stem.title())
        }
        self._cased_needles = list(cased) if self.needles else None
        self._folded = {_folded(value) for value in self.values}
        self._as_names = {column_name(text).casefold() for text in self.texts}
        plain = all(re.fullmatch(r'[^"\\/\x00-\x1f]*', text) for text in self.texts)
        self.escape = b"\\u" if plain else b"\\"
        self._stems = Words(one.decode() for one in cased)
        self._words = Words(self.texts)
        self._distinct_words = Words(text for text in self.texts if len(text) >= DISTINCT)

    def may_be_in(self, text: bytes) -> bool:
        """Return False if no value can be in the text, which spares parsing nearly all lines."""
        if self.escape in text:
            return True
        text, needles = text.lower(), self._cased_needles
        return any(needle in text for needle in needles) if needles else self._stems.may_be_in(text)

    def is_near(self, value: Any) -> bool:
        """Return whether this is one of the values but for letter case or outer spaces."""
        return type(value) is str and _folded(value) in self._folded

    def is_value(self, value: Any) -> bool:
        """Return whether this is one of the values, and if so take it off `unseen`."""
        value = str(value).lower() if type(value) is bool else value
        if type(value) not in (str, int, float) or value not in self._forms:
            return False
        self.unseen.discard(self._forms[value])
        return True

    def found_in(self, row: Row, anywhere: bool = False) -> list[Any]:
        """Return what the row has in the field, or with `anywhere` in such a field at any depth.

        Where no path can tell, a value that is too long to turn up by chance counts as found. That is in
        text which names the field but can't be parsed, inside an object in the field, in the error
        that all rows of a batch repeat, and as a cell of a row that has no column names.
        """
        if self.field == "id":
            return [row[key] for key in ("id", "response_id") if key in row]
        request, outputs, tags = (
            decode_members(encode(row.get(key, {}))) for key in ("request", "outputs", "tags")
        )
        call = Call(request=Body(request), outputs=Body(outputs), tags=tags, batch_size=row.get("batch_size"))
        call.error, call.route = row.get("error"), row.get("route")
        found = (self._wide_search if anywhere else self._search).find(call)
        values, texts = found.get(self.field, []), found.get(UNREADABLE, [])
        named = [one for text in texts for one in named_values(text, [self.field.rpartition(".")[2]])]
        values += self.texts.intersection([*named, *map(unquote_plus, named)])
        texts += (encode(one) for one in values if type(one) is dict or str(one).startswith(("{", "[")))
        if call.batch_size and call.error:
            texts.append(call.error.encode())
        if not values and (nameless := request.get(REQUEST.nameless)) and self.is_mentioned(bytes(nameless)):
            cells = (cell for cell in flattened(decode_value(nameless)) if type(cell) is str)
            values += (cell for cell in cells if len(cell) >= DISTINCT and cell in self.texts)
        return values + [word for text in texts for word in self._distinct_words.found_in(text)]

    def matches(self, row: Row) -> bool:
        return any(map(self.is_value, self.found_in(row)))

    def is_hidden_in(self, line: bytes) -> bool:
        """Return whether a value is in a JSON line only under a repeated key, which parsing overwrites."""
        return self.is_mentioned(line) and not self.is_mentioned(
            encode(json.loads(line, parse_float=str, parse_int=str))
        )

    def mentioning_fields(self, row: Row) -> Iterator[str]:
        """Yield the paths that mention a value. A path ends above a key that may be someone's data."""
        waiting: list[tuple[Any, str]] = [(member, key) for key, member in row.items()]
        while waiting:
            node, path = waiting.pop()
            if not self.is_mentioned(msgspec.json.encode(node)):
                continue
            if type(node) is list:
                waiting += ((item, path) for item in node)
            elif type(node) is dict:
                for key, member in node.items():
                    if not self.is_mentioned(msgspec.json.encode([key, member])):
                        continue
                    if self._is_plain(key):
                        waiting.append((member, f"{path}.{key}"))
                    else:
                        yield path
            else:
                yield path

    def _is_plain(self, key: str) -> bool:
        name = column_name(key).casefold()
        return bool(_PLAIN_KEY.fullmatch(key)) and not any(one in name for one in self._as_names)

    def is_mentioned(self, text: bytes, distinct_only: bool = True) -> bool:
        """Return whether a value is in the text as a whole word. Short ones count only if asked for."""
        return any((self._distinct_words if distinct_only else self._words).found_in(text))


def _runs(text: bytes) -> list[bytes]:
    """Return the runs of letters and digits in the text, and the empty run, which every text has."""
    return [*text.translate(_RUNS).split(), b""]


class Words:
    """Finds many texts as whole words, also as JSON or a URL escapes them, as quickly as it finds one."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._texts = {
            one.encode(): text for text in texts for one in (json.dumps(text)[1:-1], quote_plus(text), text)
        }
        counts = Counter(run for word in self._texts for run in _runs(word))
        self._by_rarest_run: dict[bytes, list[bytes]] = defaultdict(list)
        for word in self._texts:
            self._by_rarest_run[min(_runs(word), key=lambda run: (not run, counts[run]))].append(word)

    def may_be_in(self, text: bytes) -> bool:
        return not self._by_rarest_run.keys().isdisjoint(_runs(text))

    def found_in(self, text: bytes) -> Iterator[str]:
        """Yield the texts that stand in this one as whole words."""
        for form in {text, _ESCAPED_SPACE.sub(b" ", text)}:
            for run in self._by_rarest_run.keys() & _runs(form):
                for word in self._by_rarest_run[run]:
                    if word in form and re.search(_WHOLE % re.escape(word), form):
                        yield self._texts[word]
