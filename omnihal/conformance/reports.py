"""A report as a table, as JSON, as JUnit XML and as Markdown. Each says when the device is simulated."""

import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import omnihal
from omnihal.conformance.privacy import scrub
from omnihal.conformance.results import Report, Result, Status
from omnihal.conformance.system import describe_system

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_NAMES_SHOWN = 3
_UNWRAPPED = 10**6
"""A line break would hide the two words of a token from `scrub`."""


def as_json(report: Report) -> str:
    summary = {"conforms": report.conforms, "simulated": report.device.simulated, "counts": report.counts}
    return json.dumps(summary | asdict(report), indent=2)


def as_junit(report: Report) -> str:
    device, counts = report.device, report.counts
    skipped = counts[Status.UNSUPPORTED.value] + counts[Status.EXPECTED_FAILURE.value]
    totals = {"tests": len(report.results), "failures": counts[Status.FAILED.value], "skipped": skipped}
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", {key: str(value) for key, value in totals.items()}, errors="0")
    suite.set("name", f"omnihal check: {report.device.title}")
    properties = SubElement(suite, "properties")
    facts = {"simulated": str(device.simulated).lower(), "hardware": device.hardware, **device.versions}
    for name, value in facts.items():
        SubElement(properties, "property", name=name, value=str(value))
    for result in report.results:
        # Many viewers show nothing of the suite, so each case names the device too.
        case = SubElement(suite, "testcase", classname=report.device.title, name=result.name)
        case.set("time", str(result.seconds))
        if result.status is Status.FAILED:
            SubElement(case, "failure", message=result.detail).text = f"{result.detail}\n{result.remedy}"
        elif result.status is Status.UNEXPECTED_PASS:
            SubElement(case, "system-out").text = f"{result.status.value}: {result.remedy}"
        elif result.status is not Status.PASSED:
            SubElement(case, "skipped", message=f"{result.status.value}: {result.detail}")
    indent(suites)
    return _NOT_XML.sub("?", f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(suites, "unicode")}\n')


def as_markdown(report: Report, model: str | None) -> str:
    """For a device's owner to send us, so it names nobody."""
    facts = {"omnihal": omnihal.__version__, "System": describe_system(), "Model": model}
    remarks = [f"{r.name}: {r.detail}" for r in report.results if r.status is Status.PASSED and r.detail]
    blocks = [
        f"# omnihal check: {report.device.title}",
        "\n".join(f"- {name}: {value}" for name, value in facts.items() if value),
        f"````\n{as_table(report, _UNWRAPPED)}\n````",
        *["## Passed\n\n````\n" + "\n".join(remarks) + "\n````"] * bool(remarks),
    ]
    return scrub("\n\n".join(blocks)) + "\n"


def as_table(report: Report, width: int) -> str:
    """Passing checks are only counted. Failures come last, where a terminal leaves them in view."""
    device = report.device
    about = [device.hardware, *(f"{name} {version}" for name, version in device.versions.items())]
    blocks = [
        [f"{report.device.title}: {', '.join(about)}"],
        list(_counts(report.results)),
        list(_unsupported(report.results, width)),
        *(
            list(_explained(report.results, status, width))
            for status in (Status.EXPECTED_FAILURE, Status.UNEXPECTED_PASS, Status.FAILED)
        ),
        [f"The expected failure {pattern} names no check." for pattern in report.unknown_expectations],
        list(_verdict(report)),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _counts(results: Sequence[Result]) -> Iterator[str]:
    groups = defaultdict(list)
    for result in results:
        groups[result.name.split("/")[0]].append(result.status)
    usual = (Status.PASSED, Status.FAILED, Status.UNSUPPORTED)
    columns = [status for status in Status if status in usual or any(r.status is status for r in results)]
    yield "checks    " + "".join(f"  {status.value}" for status in columns)
    for group, statuses in groups.items():
        yield f"{group:10}" + "".join(f"  {statuses.count(s) or '-':>{len(s.value)}}" for s in columns)


def _unsupported(results: Sequence[Result], width: int) -> Iterator[str]:
    by_reason = defaultdict(list)
    for result in results:
        if result.status is Status.UNSUPPORTED:
            by_reason[result.detail].append(result.name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        yield f"unsupported: {reason}"
        yield _wrapped(", ".join(names[:_NAMES_SHOWN]) + more, width)


def _explained(results: Sequence[Result], status: Status, width: int) -> Iterator[str]:
    """Checks with one cause and one remedy share them."""
    groups = defaultdict(list)
    for result in results:
        if result.status is status:
            groups[result.detail, result.remedy].append(result.name)
    label = status.value.upper() if status is Status.FAILED else status.value
    for (detail, remedy), names in groups.items():
        yield from (f"{label}: {name}" for name in names)
        yield from (_wrapped(text, width) for text in (detail, f"Remedy: {remedy}") if text)


def _wrapped(text: str, width: int) -> str:
    lines = textwrap.wrap(text, max(width - 4, 40), break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"    {line}" for line in lines)


def _verdict(report: Report) -> Iterator[str]:
    counts = ", ".join(f"{count} {status}" for status, count in report.counts.items() if count)
    if not report.conforms:
        verdict = "does not conform"
    else:
        verdict = "passes the selected checks" if report.left_out else "conforms"
        verdict += ", apart from the expected failures" * bool(report.counts[Status.EXPECTED_FAILURE.value])
    counts += f", {report.left_out} not run" * bool(report.left_out)
    yield f"{report.device.title} {verdict}: {counts}."
    if report.device.simulated:
        yield "The device is simulated on the CPU: nothing here ran on its hardware."
