"""Groups the findings that begin together and concern the same rows, and tells each group in a sentence."""

from dataclasses import dataclass
from typing import Any

from inferlog.pipeline.observe.counts import counted
from inferlog.pipeline.report.findings import Finding, condition
from inferlog.pipeline.report.periods import Period
from inferlog.pipeline.report.rows import PeriodRows
from inferlog.schemas.calls.times import moment_of

# What users feel. The other kinds are what may have caused it.
HARMS = frozenset({"accuracy", "estimate", "errors", "lost", "cost", "latency", "volume"})
RELEASES = frozenset({"version", "prompt"})
_MAX_HARMS = 2  # that a sentence names


@dataclass
class Incident:
    """Findings, with the one that leads them first and the others by their seriousness."""

    findings: list[Finding]

    @property
    def lead(self) -> Finding:
        return self.findings[0]

    @property
    def first(self) -> Period:
        return min((one.first for one in self.findings), key=lambda period: period.start)

    @property
    def times(self) -> range:
        return range(self.first.start, max(one.times.stop for one in self.findings))

    @property
    def is_over(self) -> bool:
        return all(one.change.is_over for one in self.findings)

    def is_detail(self, finding: Finding) -> bool:
        """Return whether the finding is about a segment of a harm that the incident has for all rows."""
        wholes = (
            one
            for one in self.findings
            if finding.segment and (one.kind, one.segment) == (finding.kind, None)
        )
        start = finding.change.during[0]
        return any(
            one.change.overlaps(finding.change) and abs(one.change.during[0] - start) <= 2 for one in wholes
        )

    @property
    def text(self) -> str:
        """The harm, followed by the likely cause."""
        if len(self.findings) == 1:
            return self.lead.text
        harms = [self._harm(one) for one in self.findings if one.kind in HARMS and not self.is_detail(one)]
        causes = [one.text for one in self.findings if one.kind in RELEASES]
        columns = [one for one in self.findings if one.kind not in HARMS | RELEASES]
        outputs = [one for one in columns if (one.column or "").startswith("outputs")]
        if inputs := [one for one in columns if one not in outputs]:
            causes.append(self._moved(inputs, "inputs", in_full=not harms))
        if outputs and not (harms and causes):
            causes.insert(len(causes) if harms else 0, self._moved(outputs, "outputs"))
        if (more := len(harms) - _MAX_HARMS) > 0:
            harms[_MAX_HARMS:] = [f"{more} more got worse"]
        return "; ".join(harms + causes)

    def _harm(self, finding: Finding) -> str:
        details = [one for one in self.findings if one.kind == finding.kind and self.is_detail(one)]
        text = finding.headline or finding.text
        if not details or finding.segment:
            return text
        more = f", and in {counted(len(details) - 1, 'more segment')}" * (len(details) > 1)
        return f"{text}, most of all {details[0].place}{more}"

    def _moved(self, findings: list[Finding], what: str, in_full: bool = False) -> str:
        most = max(findings, key=lambda one: (round(one.harm, 2), one.seriousness))
        if (count := len({one.column for one in findings})) == 1:
            return findings[0].text
        if what == "outputs":  # which are few, and change together
            return most.text
        name = most.subject
        if in_full and most.text.startswith(f"{name} "):
            name += ", which" + most.text.removeprefix(name)
        if most.change.usual == [len(most.periods)]:
            return f"{count} {what} differ from the training data, most of all {name}"
        return f"{count} {what} moved that {self.first.unit}, most of all {name}"

    @property
    def course(self) -> str:
        return next((one.course for one in self.findings if one.kind not in RELEASES), "")

    @property
    def sentence(self) -> str:
        return f"{self.first}: {self.text}. {self.course}".strip()

    @property
    def where(self) -> str:
        """A condition in SQL that selects the rows of all its findings. A release adds none of its own."""
        own = [one for one in self.findings if one.kind not in RELEASES] or self.findings
        spans = dict.fromkeys((one.times, one.rows.sql) for one in own)
        wholes = [times for times, rows in spans if not rows]
        parts = [
            condition(times, rows)
            for times, rows in spans
            if not any(times[0] in one and times[-1] in one and (rows or times != one) for one in wholes)
        ]
        return parts[0] if len(parts) == 1 else f"({' OR '.join(f'({one})' for one in parts)})"

    def as_json(self, indexes: dict[Finding, int]) -> dict[str, Any]:
        """Return the incident as `report --json` prints it, given each finding's index."""
        return {
            "since": moment_of(self.times.start),
            "until": moment_of(self.times.stop),
            "ongoing": not self.is_over,
            "sentence": self.sentence,
            "findings": [indexes[one] for one in self.findings],
            "where": self.where,
        }


def incidents_of(findings: list[Finding], calls: PeriodRows) -> list[Incident]:
    """Return the incidents, the most serious first, of findings that are in that order themselves."""
    incidents: list[Incident] = []
    # Harms come first, and among them the whole before its segments.
    for finding in sorted(
        findings, key=lambda f: ((f.kind not in HARMS) + (f.kind in RELEASES), bool(f.segment))
    ):
        if same := [one for one in incidents if _belongs_to(one, finding, calls)]:
            nearest = min(same, key=lambda one: abs(one.lead.first.start - finding.first.start))
            nearest.findings.append(finding)
        else:
            incidents.append(Incident([finding]))
    for incident in incidents:
        # A segment's harm leads where it is of a worse kind than what happened to all rows.
        lead = max(
            incident.findings, key=lambda f: (f.kind in HARMS, not incident.is_detail(f), f.seriousness)
        )
        incident.findings.sort(key=lambda one: one is not lead)
    return sorted(incidents, key=lambda one: -max(each.seriousness for each in one.findings))


def _belongs_to(incident: Incident, finding: Finding, calls: PeriodRows) -> bool:
    """Return whether the finding may have begun with all of the incident's, and is about the same rows."""
    if incident.is_detail(finding):
        return True
    own = [one for one in incident.findings if not incident.is_detail(one)]
    began_with = finding.change.starts.intersection(*(one.change.starts for one in own))
    return bool(began_with) and all(_share_rows(calls, finding, other) for other in own)


def _share_rows(calls: PeriodRows, one: Finding, other: Finding) -> bool:
    """Return whether a segment and another finding's rows are mostly the same, or one lies in the other."""
    if not (one.rows.sql and other.rows.sql and (one.segment or other.segment)):
        return True
    both, least = calls.workspace.row(f"""
        SELECT count(*) FILTER (WHERE a AND b), least(count(*) FILTER (WHERE a), count(*) FILTER (WHERE b))
        FROM (SELECT ({one.rows.sql}) AS a, ({other.rows.sql}) AS b FROM {calls.view}
              WHERE period IN {sorted(one.change.starts | other.change.starts)})
    """)
    return bool(both >= least / 2)
