"""Posts each new incident to a webhook, and records in the store which ones it has posted.

`_notified/<hash of the URL>/<model>.json` has the kinds, columns and times of the posted incidents' findings.
It holds no sentence and no URL. A post is recorded after it was accepted, so a crash may repeat one.
"""

import hashlib
import html
import urllib.parse
from collections.abc import Callable

import msgspec
import urllib3

from inferlog.pipeline.errors import SetupError
from inferlog.pipeline.report.findings import Finding
from inferlog.pipeline.report.formatting import printable
from inferlog.pipeline.report.incidents import HARMS, RELEASES, Incident
from inferlog.pipeline.report.periods import MAX_DAYS
from inferlog.pipeline.store.layout import encode_name
from inferlog.pipeline.store.store import Store
from inferlog.schemas.calls.times import DAY_MS, moment_of

_FOLDER = "_notified"
_TIMEOUT = 15  # seconds
# Slack takes one post a second, and answers the others with 429. Any other may have been taken, so it waits.
_RETRIES = urllib3.Retry(
    total=3, connect=0, read=0, other=0, redirect=False, allowed_methods=None, status_forcelist=[429],
    backoff_factor=1, raise_on_status=False, respect_retry_after_header=False,
)  # fmt: skip


class _Told(msgspec.Struct):
    """A finding of an incident that was posted."""

    kind: str
    column: str | None
    since: int
    until: int

    @classmethod
    def of(cls, finding: Finding) -> "_Told":
        # Labels that bear an estimate out make no new incident.
        kind = "accuracy" if finding.kind == "estimate" else finding.kind
        return cls(kind, finding.column, finding.times.start, finding.times.stop)

    def is_like(self, other: "_Told") -> bool:
        overlap = self.since < other.until and other.since < self.until
        return overlap and (self.kind, self.column) == (other.kind, other.column)


def _check_url(url: str) -> None:
    """Raise SetupError, without the URL, which is a secret, unless it is one of HTTP."""
    try:
        parts = urllib3.util.parse_url(url)
    except ValueError:
        parts = urllib3.util.Url()
    if parts.scheme not in ("http", "https") or not parts.host:
        raise SetupError("--notify takes a URL that begins with https:// or http://")


class Notifier:
    """Posts to one URL. `posted` and `failed` count the incidents."""

    def __init__(self, store: Store, url: str, warn: Callable[[str], None]) -> None:
        _check_url(url)
        self._store, self._url, self._warn = store, url, warn
        self._folder = f"{_FOLDER}/{hashlib.sha256(url.encode()).hexdigest()[:16]}"
        self._is_unreachable = False
        self.posted = self.failed = 0

    def tell(self, model: str, incidents: list[Incident]) -> None:
        """Post those of a model's incidents that were not posted before, the oldest first."""
        if not incidents:
            return
        path = f"{self._folder}/{encode_name(model)}.json"
        try:
            told = msgspec.json.decode(self._store.read(path) or b"[]", type=list[_Told])
        except msgspec.DecodeError:
            raise SetupError(
                f"{self._store.url(path)} is damaged; delete it to post all incidents again"
            ) from None
        oldest = min(one.times.start for one in incidents) - MAX_DAYS * DAY_MS
        told = [one for one in told if one.until > oldest]
        known, new = _recognized(incidents, told), []
        for incident in incidents:
            own = [one for one in incident.findings if one in known]
            # A release that was posted by itself doesn't stand for the harm that it turns out to do.
            if own and not (incident.lead.kind in HARMS and all(one.kind in RELEASES for one in own)):
                told += [_Told.of(one) for one in incident.findings if one not in known]
            else:
                new.append(incident)
        # This comes before any post, so that a store that can't be written gets none again at every run.
        self._store.write(path, msgspec.json.encode(told))
        for incident in sorted(new, key=lambda one: one.times.start):
            if self._post(model, incident):
                told += [_Told.of(one) for one in incident.findings if one not in known]
                self._store.write(path, msgspec.json.encode(told))
                self.posted += 1
            else:
                self.failed += 1

    def _post(self, model: str, incident: Incident) -> bool:
        if self._is_unreachable:
            return False
        body = {
            # Slack reads &, < and > as markup even where `mrkdwn` is off.
            "text": html.escape(f"{printable(model)}, {incident.sentence}", quote=False),
            "mrkdwn": False,
            "unfurl_links": False,
            "model": model,
            "since": moment_of(incident.times.start),
            "until": moment_of(incident.times.stop),
            "kinds": sorted({one.kind for one in incident.findings}),
        }
        headers = {"Content-Type": "application/json"}
        if auth := urllib3.util.parse_url(self._url).auth:
            headers |= urllib3.make_headers(basic_auth=urllib.parse.unquote(auth))
        try:
            status = urllib3.request(
                "POST", self._url, body=msgspec.json.encode(body), headers=headers,
                timeout=_TIMEOUT, retries=_RETRIES, redirect=False, preload_content=False,
            ).status  # fmt: skip
        except urllib3.exceptions.HTTPError as error:
            self._is_unreachable = True
            self._warn(f"--notify could not post: {type(getattr(error, 'reason', None) or error).__name__}.")
            return False
        if not 200 <= status < 300:
            self._warn(f"--notify could not post: the answer had status {status}.")
        return 200 <= status < 300


def _recognized(incidents: list[Incident], told: list[_Told]) -> set[Finding]:
    """Return the findings that were posted, and bring their records up to date. Each stands for one."""
    free, known = list(told), set()
    findings = (finding for incident in incidents for finding in incident.findings)
    for finding in sorted(findings, key=lambda one: one.times.start):
        now = _Told.of(finding)
        if record := next((one for one in free if one.is_like(now)), None):
            free = [one for one in free if one is not record]
            record.since, record.until = min(record.since, now.since), now.until
            known.add(finding)
    return known
