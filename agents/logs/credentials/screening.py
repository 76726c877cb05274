"""Rules out, at about a nanosecond a byte, nearly all JSON that holds no credential.

Every stored byte comes through here. NumPy first finds the few places that have a telling fragment, three
times as fast as RE2 reads, and RE2 then looks at those. A property test holds both to the masking.
"""

import re
from collections.abc import Iterator

import numpy as np

from inferlog.agents.logs.credentials.patterns import KEY_FORMS, NAME, WORD_START, pattern_set
from inferlog.schemas.tensor import Array

_SIGNS = (
    # A name, and then a value that is no boolean, or whatever follows it in a list, a URL, XML or CSV.
    NAME + rb"""[ _]*(?:"\s*(?:[,\]}]|:\s*(?:["\[{]|\d{4}))|[=:>\[\]\\'%]|[,;|]\w)""",
    rb"--[\w.-]*%b_* [^\s-]" % NAME,
    WORD_START + rb"(?:%b|eyJ[\w-]{8,}(?:\.|\z))" % KEY_FORMS,
    rb"(?i:bearer)(?: +|%20)[\w.~+/=\\-]{8}|PRIVATE KEY",
    rb""":\\*/\\*/[^\s/?#"]*(?:@|\z)|(?:[?&;]|0026)(?:token|sig)=""",
    # An escaped letter could spell anything.
    rb"\\u00(?:[46][^0]|[57][0-9aA]|5[fF])|%[4-7][[:xdigit:]][\w%.-]*=",
)
# Five characters of each of those signs, in up to 32 fragments. A small letter stands for its capital too.
_FRAGMENTS = rb"""
    passw  ss[\x20_.+-]wo  sphra  ori[sz]a  ecret  ookie  oken[^a-z]  [zg]-sig  [?&;6]sig=  earer
    [istneg\x20_.+-]key[^a-rt-z]  [^g-mo-qsu-z]sk-[\w-]  k_liv  k_tes  gsk_\w  A[KS]IA\w  AIza[\w-]  ya29\.
    gh[pousr]_\w  b_pat  lpat-  xox[a-z]-  xapp-  slack  [^g-mo-qsu-z]hf_\w  [^g-mo-qsu-z]eyJ[\w-]
    .://.  :\\[/\\][/\\].  \\u00[4-7]  .%[4-7][\da-f].  .pwd[^a-z]  _pass
""".split()
_PLACES = np.arange(5).reshape(5, 1)
_SHORT = 2**15  # bytes, below which NumPy gains less than it costs to start
_PIECE = 2**16  # pairs of bytes, whose arrays stay in the processor's cache
_PIECES = 4  # whose rough places are checked together
_BLOCK, _REACH = 32, 128  # a sign lies within these many bytes before and after its fragment's block


def _byte_table() -> Array:
    """Return, for each of the five places and each byte, a bit for each fragment that has it there."""
    table = np.zeros((5, 256), np.uint32)
    for bit, fragment in enumerate(_FRAGMENTS):
        for row, one in zip(table, re.findall(rb"\[[^]]+\]|\\.|.", fragment), strict=True):
            flags = re.DOTALL if one.isupper() else re.DOTALL | re.IGNORECASE
            row[list(b"".join(re.findall(one, bytes(range(256)), flags)))] |= 1 << bit
    return table


def _pair_table() -> Array:
    """Return a rougher table for pairs of bytes, which takes half as many look-ups to go through a text.

    A number's low half says which fragments may begin with the pair, and its high half which may go on
    with it. Two fragments share each bit, and each counts from its first and from its second character.
    """
    at = [np.bitwise_and.outer(_BYTES[place + 1], _BYTES[place]).ravel() for place in range(4)]
    begins, goes_on = ((bits | bits >> 16) & 0xFFFF for bits in (at[0] | at[1], at[2] | at[3]))
    return np.asarray(begins | goes_on << 16)


_BYTES = _byte_table()
_PAIRS, _has_sign = _pair_table(), pattern_set([b"|".join(_SIGNS)])


def may_hold_credential(text: bytes) -> bool:
    """Return False if masking would leave this JSON as it is."""
    return bool(_has_sign(text)) if len(text) < _SHORT else any(suspect_spans(text))


def suspect_spans(text: bytes) -> Iterator[tuple[int, int]]:
    """Yield the start and end of short spans, in order. Each credential has its name or its start in one."""
    letters, pairs = np.frombuffer(text, np.uint8), np.frombuffer(text, "<u2", len(text) // 2)
    for first in range(0, len(pairs), _PIECE * _PIECES):
        pieces = range(first, min(first + _PIECE * _PIECES, len(pairs)), _PIECE)
        even = 2 * np.concatenate([at + _rough_places(pairs[at : at + _PIECE + 1]) for at in pieces])
        starts = np.add.outer(even, (-1, 0)).ravel()
        fragments = np.bitwise_and.reduce(_BYTES[_PLACES, letters.take(starts + _PLACES, mode="clip")])
        for block in dict.fromkeys((starts[fragments != 0] // _BLOCK).tolist()):
            start, end = max(block - 1, 0) * _BLOCK, block * _BLOCK + _REACH
            if _has_sign(text[start:end]):
                yield start, end


def _rough_places(pairs: Array) -> Array:
    bits = _PAIRS.take(pairs, mode="wrap")
    both = bits[1:] >> 16
    both &= bits[:-1]
    return both.astype(bool).nonzero()[0]
