"""What counts as a credential: the names of fields that hold one, and the forms of well-known keys.

`screening.py` spares most text a search for these, so a new one may also need a pattern there.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import re2

MASK = b"[secret]"

_GAP = rb"[ _.+-]?"
# How such a name ends. A bare `token` or `key` is not among them, as models have features of those names.
# Of two names that begin alike, the longer comes first, since a search takes the first that fits.
NAME = (
    rb"(?i:pass(?:~words?|wd|phrase)(?:~(?:confirm(?:ation)?|again|[12]))?|secret~key~base"
    rb"|(?:api|access|secret|private|subscription|signing|encryption)~keys?|account~key"
    rb"|pwd|(?:db|database|mysql|pg|redis|smtp|mail|admin|user)_pass|x-(?:amz|goog)-signature"
    rb"|(?:api|access|refresh|id|auth|authori[sz]ation|bearer|session|security|secret|private|jwt"
    rb"|github|gitlab|slack|hf)~token|authori[sz]ation|secret|cookie)"
).replace(b"~", _GAP)
# These end so too, and mean something else: has_password, valid_token, work_authorization, top_secret.
_OTHER_MEANING = re.compile(
    r"(?:^|\.)(?:(?:has|is|uses?|needs|requires|forgot)_|(?!x_|http|proxy|header|grpc)\w+authori[sz]ation$)"
    r"|[a-z]id_?token$|(?:top|trade)_?secret$|_(?:since|until|without)_"
)
_NO_CREDENTIAL = re.compile(
    rb"(?i:true|false|yes|no|none|null|string|)|\[(?:secret|unreadable)\]"
    rb"|\*++|\$[A-Z_]++|\$\{[\w.]++|\$?\{[\w .{}]+\}|<[\w -]++>|YOUR_[A-Z_]++|your[_-][a-z_-]++"
)
# Under these names, only some values are credentials.
_ORDINARY_VALUES = {
    "cookie": re.compile(rb"[^=]*"),  # the header has name=value; a feature has not
    "authorization": re.compile(rb"[A-Za-z]{1,12}"),  # a payment's "approved"
    "pwd": re.compile(rb"(?s)(?:[/~]|[A-Z]:\\).*|[A-Za-z]{1,3}"),  # a shell's folder, or a flag
    "accountkey": re.compile(rb".*[^=]"),  # a warehouse's surrogate key, where Azure's is padded base64
}

KEY_FORMS = b"|".join(
    (
        rb"sk-[a-z0-9_-]*(?:[A-Z]|[a-z0-9]{20})[\w-]*",  # OpenAI and Anthropic, but not sk-learn-iris-model
        rb"[sr]k_(?:live|test)_\w{16,}|gsk_\w{40,}",  # Stripe and Groq
        rb"A[KS]IA[A-Z0-9]{16}\b",  # AWS
        rb"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}",
        rb"(?:xox[a-z]|xapp)-\d[\w-]{10,}|hooks\.slack\.com\\*/services\\*/[\w/]{20,}",
        rb"AIza[\w-]{35,}|ya29\.[\w.-]{20,}",  # Google
        rb"hf_[A-Za-z0-9]{30,}",  # Hugging Face
        rb"eyJ[\w-]{8,}\.[\w-]{2,}\.[\w.-]*",  # JSON Web Tokens
    )
)
# A key begins a word, also right after an escape in JSON.
WORD_START = rb"(?:\b|\\[a-z]|\\u\w{4})"


def _byte_options() -> Any:
    """Return RE2's options for searching any bytes. It takes linear time, whatever the text."""
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    return options


def compiled(pattern: bytes) -> Any:
    return re2.compile(pattern, _byte_options())


def pattern_set(patterns: Iterable[bytes]) -> Callable[[bytes], list[int] | None]:
    """Return a function that gives the indexes of the patterns in a text. A call costs less than a search."""
    found = re2.Set.SearchSet(_byte_options())
    for pattern in patterns:
        found.Add(pattern)
    found.Compile()
    return found.Match  # type: ignore[no-any-return]


_ends_as_name = re.compile(NAME.decode() + "$").search


@functools.lru_cache(maxsize=4096)
def _is_name(name: str) -> bool:
    if not _ends_as_name(name := name.rstrip("[] _")):
        return False
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[ +-]", "_", name).replace("[", ".").lower()
    return not _OTHER_MEANING.search(words)


def is_credential_name(name: str) -> bool:
    """Return whether a field of this name holds a credential, as `db.password` and `X-Api-Key` do."""
    return _is_name(name[-100:])


def is_credential_value(name: str, value: bytes) -> bool:
    """Return whether the text in a field of such a name is one, and not empty or a placeholder."""
    letters = re.sub("[^a-z]", "", name[-100:].lower())
    ordinary = [pattern for ending, pattern in _ORDINARY_VALUES.items() if letters.endswith(ending)]
    return not any(pattern.fullmatch(value) for pattern in (_NO_CREDENTIAL, *ordinary))
