"""Rules out nearly all JSON that holds no credential.

Every stored byte comes through here, so it uses Hyperscan. Property tests hold it to RE2, and to the masking.
"""

from collections.abc import Sequence

from inferlog.agents.logs.credentials.patterns import KEY_FORMS, NAME, WORD_START
from inferlog.agents.logs.signs import Signs

# Wherever masking would find a credential, one of these patterns matches. They match other text too.
_SIGNS = (
    # A name, and then a value that is no boolean, or whatever follows it in a list, a URL or a text.
    NAME + rb"""[ _]*(?:"\s*(?:[,\]}]|:\s*(?:["\[{]|\d{4}))|[=:>\[\]\\'%|*`\xef]|[,;][\w"\\]|value)""",
    # The end of an option such as --db-password. Looking for its two dashes is slow on Markdown's tables.
    rb"[\w.-]%b_* +[^ -]" % NAME,
    # Options that are not named like a credential: --token, and curl's for a login.
    rb"--token[ =][\w.~+/=-]{16}| (?:-u|--user) [^ :]+:",
    WORD_START + rb"(?:%b)" % KEY_FORMS,
    rb"(?i:bearer)(?: +|%20)[\w.~+/=\\-]{8}|PRIVATE KEY",
    rb""":\\*/\\*/(?:[^ \n/?#"]*|[\w.-]+:[^ \n"]*)@|(?:[?&;]|0026)(?:token|sig)=""",
    # An escaped letter could spell anything.
    rb"\\u00(?:[46][^0]|[57][0-9aA]|5[fF])|%[4-7][[:xdigit:]][\w%.-]*=",
)
_signs = Signs(_SIGNS)


def may_hold_credential(text: bytes) -> bool:
    """Return False if masking would leave this JSON as it is."""
    return _signs.occur_in(text)


def suspects(texts: Sequence[bytes]) -> list[int]:
    """Return the indexes of the texts that may hold a credential. Usually one pass rules out all."""
    if not may_hold_credential(b"\n".join(texts)):
        return []
    return [index for index, text in enumerate(texts) if may_hold_credential(text)]
