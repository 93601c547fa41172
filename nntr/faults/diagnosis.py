"""Name the cause of each finding. A cause is named only if its replay reproduces the candidate."""

import time
from collections.abc import Iterator

import numpy as np

from nntr.faults.base import Stage
from nntr.faults.injection import OPTIMIZER, Injection, injections
from nntr.faults.search import Search
from nntr.faults.trial import Match, Trial, length
from nntr.parity.judge import Verdict
from nntr.parity.local import NodeCheck
from nntr.parity.results import Cause, Finding

TIME_LIMIT = 60.0  # seconds of search per golden; the verdict never depends on it


@np.errstate(all="ignore")
def diagnose(verdict: Verdict) -> None:
    """Fill in the causes of the verdict's findings."""
    result = verdict.result
    diagnosis = _Diagnosis(verdict.check, result.findings)
    for stage, layers, keys in _stages(verdict.check):
        diagnosis.explain(stage, layers, keys)
    causes = (cause.id for finding in result.findings for cause in finding.causes)
    result.causes = list(dict.fromkeys(causes))
    if time.monotonic() > diagnosis.deadline:
        result.notes.append(
            f"The search for causes stopped after {TIME_LIMIT:.0f} s; a smaller golden is quicker."
        )


def _stages(check: NodeCheck) -> Iterator[tuple[Stage, list[str], list[str]]]:
    """The wrong stages in causal order: a layer's forward or backward pass, or the update."""
    graph = check.graph
    grouped: dict[tuple[Stage, str], list[str]] = {}
    for key in check.keys:
        slot = graph.slots[key]
        if key in graph.trained:
            grouped.setdefault(("update", OPTIMIZER), []).append(key)
        else:
            stage: Stage = "backward" if slot.kind in ("dx", "gradient") else "forward"
            grouped.setdefault((stage, slot.layer), []).append(key)
    for (stage, _), keys in grouped.items():
        if layers := [graph.slots[key].layer for key in keys if key in check.mismatches]:
            yield stage, list(dict.fromkeys(layers)), keys


class _Diagnosis:
    def __init__(self, check: NodeCheck, findings: list[Finding]) -> None:
        self.check, self.deadline = check, time.monotonic() + TIME_LIMIT
        self.findings = {finding.layer: finding for finding in findings}
        # For each stage explained so far, the hypotheses that explain it equally well.
        self.explained: list[tuple[list[Match], list[Finding], list[Stage]]] = []
        self.tried_own_training = self.trains_wrongly = False
        self.mysteries: set[str] = set()  # layers whose forward pass nothing explains

    def explain(self, stage: Stage, layers: list[str], keys: list[str]) -> None:
        findings = [self.findings[layer] for layer in layers]
        trial = Trial(self.check, keys, own_training=self.trains_wrongly)
        involved = {node.name for node in trial.scope.nodes}
        if involved & self.mysteries or not np.isfinite(trial.error).all():
            self._give_up(stage, findings, "")
        elif not trial.is_telling():
            self._give_up(
                stage, findings, "Too few values are wrong, by too little, to tell faults apart."
            )
        elif not self._follows_from_earlier(trial, stage, findings):
            self._search(trial, stage, findings)
        self._publish()

    def _known(self, trial: Trial, but: list[Match] | None = None) -> list[Injection]:
        involved = {node.name for node in trial.scope.nodes} | {OPTIMIZER}
        faults = [
            f for matches, _, _ in self.explained if matches is not but for f in matches[0].faults
        ]
        return [injection for injection in faults if involved & injection.places.keys()]

    def _follows_from_earlier(self, trial: Trial, stage: Stage, findings: list[Finding]) -> bool:
        """Is this stage wrong only through faults that are named already? It may single one out."""
        for matches, named, stages in reversed(self.explained):
            others = self._known(trial, but=matches)
            if len(others) == len(self._known(trial)):
                continue
            hypotheses = [(match, others + match.faults) for match in matches]
            surviving = [
                m for m, faults in hypotheses if trial.confirm(faults, trial.screen(faults))
            ]
            if surviving:
                matches[:] = surviving
                named += [finding for finding in findings if all(finding is not f for f in named)]
                stages += [stage] * (stage not in stages)
                return True
        return False

    def _search(self, trial: Trial, stage: Stage, findings: list[Finding]) -> None:
        search, matches = self._attempt(trial, stage)
        hidden_training = trial.first and self.check.evidence.at(trial.first).borrowed
        if not matches and hidden_training and not self.tried_own_training:
            self.tried_own_training = True
            # Right at first and wrong later, with no weights shown: it may be training wrongly.
            search, matches = self._attempt(Trial(self.check, trial.keys, own_training=True), stage)
            self.trains_wrongly = bool(matches)
        if matches:
            self.explained.append((matches, list(findings), [stage]))
        else:
            self._give_up(stage, findings, _evidence(trial, search))

    def _attempt(self, trial: Trial, stage: Stage) -> tuple[Search, list[Match]]:
        scope, known = trial.scope, self._known(trial)
        stages = {stage} | ({"backward", "update"} if scope.updates else set())
        if scope.backward and not self._shows_forward(trial):
            stages.add("forward")
        suspects = [i for i in injections(self.check.graph, scope.nodes) if i.stage in stages]
        search = Search(trial, known, self.deadline)
        return search, search.run(suspects)

    def _shows_forward(self, trial: Trial) -> bool:
        """Does the candidate hold the tensors that would have shown a forward fault?"""
        held = self.check.evidence.at(trial.first).got
        return all(node.outputs[0] in held for node in trial.scope.nodes if node.weights)

    def _give_up(self, stage: Stage, findings: list[Finding], evidence: str) -> None:
        for finding in findings:
            finding.unexplained.append(stage)
            finding.evidence = finding.evidence or evidence
            if stage == "forward":
                self.mysteries.add(finding.layer)

    def _publish(self) -> None:
        for finding in self.findings.values():
            finding.causes = []
        for matches, findings, stages in self.explained:
            causes = {
                (injection.fault.id, injection.detail, *injection.places): _cause(
                    injection, match, stages
                )
                for match in matches
                for injection in match.faults
            }
            for finding in findings:
                finding.causes += causes.values()


def _cause(injection: Injection, match: Match, stages: list[Stage]) -> Cause:
    summary, fix, _ = injection.fault.sentences()
    return Cause(
        id=injection.fault.id,
        layers=[place for place in injection.places if place != OPTIMIZER],
        summary=summary,
        detail=injection.detail,
        fix=fix,
        reproduces=list(stages),
        residual=match.residual,
        together_with=[other.fault.id for other in match.faults if other is not injection],
    )


def _evidence(trial: Trial, search: Search) -> str:
    """What the search learned, though it named nothing."""
    text = f"None of {search.tried} replayed faults reproduces it."
    error = trial.error
    wrong = np.abs(error) > 1
    if error.size > 8 and wrong.sum() == 1:
        return f"{text} One value is wrong: look for a stray write or an index off by one."
    if error.size > 8 and wrong.mean() > 0.5 and length(error) > 0:
        return f"{text} The error is spread over {wrong.mean():.0%} of the values."
    return text
