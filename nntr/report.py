"""A result as text: where it is wrong, how far off, what still holds, and why."""

from collections import Counter
from collections.abc import Iterator

from nntr.parity.results import Cause, Finding, Mismatch, Result

SHOWN_FINDINGS = 8
SHOWN_NAMES = 6
_HEADINGS = {"pass": "PASS", "mismatch": "FAIL", "inconclusive": "INCONCLUSIVE"}


def report(result: Result) -> str:
    heading = f"{_HEADINGS[result.status]} {result.golden}"
    if result.candidate:
        heading += f" against {result.candidate}"
    if result.status != "mismatch":
        heading += f": {count(result.checked, 'tensor')} in {count(result.iterations, 'iteration')}"
    return "\n".join([heading, *(f"  {line}" for line in _body(result))])


def remarks(result: Result) -> bool:
    """Has the result more to say than that it passed?"""
    return not result.passed or bool(result.candidate or result.notes)


def summary(results: list[Result], errors: int = 0, skipped: int = 0) -> str:
    statuses = Counter(result.status for result in results)
    parts = {"failed": statuses["mismatch"], "inconclusive": statuses["inconclusive"]}
    parts |= {"unreadable": errors, "skipped": skipped}
    text = f"{statuses['pass']} of {count(len(results) + errors + skipped, 'golden')} passed"
    text += "".join(f", {number} {word}" for word, number in parts.items() if number)
    if any(result.judged_against == "numpy" for result in results):
        text += ". A trace verified alone is judged against NumPy, not against Keras"
    return f"{text}."


def _body(result: Result) -> Iterator[str]:
    told: list[Cause] = []
    for finding in result.findings[:SHOWN_FINDINGS]:
        yield _place(finding.mismatches[0])
        yield from (f"  {line}" for line in _details(finding, told))
    if rest := result.findings[SHOWN_FINDINGS:]:
        yield f"Also wrong: {_some([finding.layer for finding in rest])}."
    if result.status == "mismatch":
        needed = result.tolerance_to_pass
        yield f"It would pass with --tolerance {needed:g}." if needed else "No tolerance passes it."
    if result.inconclusive_layers and result.status != "mismatch":
        yield (
            f"Every tensor of {_some(result.inconclusive_layers)} is too noisy to judge. Supply "
            "more of them, or record with smaller inputs or fewer steps."
        )
    if result.too_noisy:
        yield f"Too noisy to judge: {_some(result.too_noisy)}."
    if result.not_checked:
        yield f"Not checked: {_some(result.not_checked)}."
    if result.echo:
        yield (
            "WARNING: every value equals the golden's to the last bit, which independent code "
            "does not achieve. Does the candidate merely echo the golden?"
        )
    yield from result.notes


def _place(wrong: Mismatch) -> str:
    if wrong.check == "anchor":
        return f"before iteration 0: {wrong.address} must be finite and equal the golden's"
    where = f"iteration {wrong.iteration}, {wrong.layer}, {wrong.phase}"
    return f"{where}: {_tensor(wrong)} {wrong.shape or ''}".strip()


def _tensor(wrong: Mismatch) -> str:
    prefix = {"gradient": "gradient of ", "weight": "new "}.get(wrong.kind, "")
    return prefix + wrong.tensor


def _details(finding: Finding, told: list[Cause]) -> Iterator[str]:
    first, *others = finding.mismatches
    worst = f"; worst at {list(first.index)}" if first.index else ""
    yield (
        f"{first.wrong} of {count(first.size, 'value')} differ{worst}: got {first.got:.7g}, "
        f"expected {first.expected:.7g}, allowed error {first.allowed:.1e}"
    )
    if first.check == "lockstep":
        yield "Every node passes alone, but the free run drifts further than rounding explains."
    if extent := _extent(finding):
        yield extent
    if others:
        yield f"Also wrong: {_some([_tensor(wrong) for wrong in others])}."
    if correct := [_plain(name) for name in finding.still_correct]:
        yield f"Still correct: {_some(correct)}."
    if not finding.causes and len(finding.suspects) > 1:
        yield f"Suspects: {_some(finding.suspects)}; the tensors between them are not given."
    for cause in finding.causes:
        yield from _cause(cause, finding, told)
    if finding.unexplained:
        stages = f" ({' and '.join(finding.unexplained)})" if finding.causes else ""
        yield f"Cause{stages}: unexplained. {finding.evidence}".strip()


def _plain(name: str) -> str:
    if name.endswith(".grad"):
        return f"gradient of {name.removesuffix('.grad')}"
    return name if name.startswith(("output", "dx", "d_", "loss", "penalty")) else f"new {name}"


def _extent(finding: Finding) -> str:
    """Which time steps and gates are wrong, in the phase that went wrong first."""
    phase = finding.mismatches[0].phase
    wrong = [mismatch for mismatch in finding.mismatches if mismatch.phase == phase]
    parts = []
    if timed := next((mismatch for mismatch in wrong if mismatch.steps), None):
        steps = timed.steps or []
        if steps == list(range(steps[0], steps[-1] + 1)) and len(steps) > 1:
            ends = (
                (steps[-1], "down", steps[0])
                if phase == "backward"
                else (steps[0], "up", steps[-1])
            )
            parts.append("from time step {} {} to {}".format(*ends))
        else:
            parts.append(f"at time step{'s' * (len(steps) > 1)} {_some(list(map(str, steps)))}")
        parts[0] += f" (of 0 to {timed.step_count - 1})"
    if gates := list(dict.fromkeys(gate for mismatch in wrong for gate in mismatch.gates or ())):
        parts.append(f"in the {_some(gates)} gate{'s' * (len(gates) > 1)}")
    return f"Wrong {', '.join(parts)}." if parts else ""


def _cause(cause: Cause, finding: Finding, told: list[Cause]) -> Iterator[str]:
    where = f" in {_some(cause.layers)}" if cause.layers not in ([], [finding.layer]) else ""
    detail = f" ({cause.detail})" if cause.detail else ""
    if any((cause.id, cause.detail) == (other.id, other.detail) for other in told):
        yield f"Cause{where}: {cause.id}{detail}, as above."
        return
    told.append(cause)
    yield f"Cause{where}: {cause.summary.removesuffix('.')}{detail}. [{cause.id}]"
    pair = f" together with {_some(cause.together_with)}" if cause.together_with else ""
    closeness = f"to {cause.residual:.0e}" if cause.residual else "exactly"
    yield f"  Replaying it{pair} reproduces the {_some(cause.reproduces)} tensors {closeness}."
    yield f"  Fix: {cause.fix}"


def _some(names: list[str]) -> str:
    if len(names) > SHOWN_NAMES:
        names = [*names[: SHOWN_NAMES - 1], f"{len(names) - SHOWN_NAMES + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
