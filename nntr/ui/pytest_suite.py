"""The goldens of one pytest run: their tests, and what the summary says of them."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from nntr.api import examine
from nntr.candidates import candidate_for
from nntr.errors import InputError, NotApplicable
from nntr.options import VerifyOptions
from nntr.ui.report import count, coverage, report, some

SCOPE = "nntr"  # the property of a golden's test, in the JUnit file too, that says what was judged


class GoldenSuite:
    """A plugin that is registered only when --nntr is given."""

    def __init__(self, goldens: list[Path], options: VerifyOptions) -> None:
        self.goldens, self.options = dict.fromkeys(goldens), options
        self.candidate = candidate_for(None, options)
        self.passed: dict[str, list[str]] = {}  # the goldens' names, by what was judged
        self.skipped = self.judged = 0

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """We add the goldens ourselves: pytest's search leaves out build/, venv/ and others."""
        collected = yield
        if isinstance(collector, pytest.Session):
            others = [path for path in self.goldens if not collector.isinitpath(path)]
            collected.result += [self._file(collector, path) for path in others]
        return collected

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.File | None:
        """A golden that is named as a test path."""
        named = file_path in self.goldens and parent.session.isinitpath(file_path)
        return self._file(parent, file_path) if named else None

    def _file(self, parent: pytest.Collector, path: Path) -> "GoldenFile":
        name = Path(os.path.relpath(path, parent.config.rootpath)).as_posix()
        file = GoldenFile.from_parent(parent, path=path, nodeid=name)
        file.suite = self
        return file

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """With xdist, this is where the controlling process hears of each test."""
        judged = dict(report.user_properties).get(SCOPE)
        if report.when != "call" or judged is None:
            return
        self.skipped += report.skipped
        self.judged += not report.skipped
        if report.passed:
            self.passed.setdefault(str(judged), []).append(report.nodeid.rpartition("::")[2])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(session.config, "workerinput")  # it has seen only its own share
        if self._compared_nothing() and session.exitstatus == pytest.ExitCode.OK and not is_worker:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        lines = [
            f"PASS {count(len(names), 'golden')} ({some(names)}): {judged}"
            for judged, names in self.passed.items()
        ]
        if self._compared_nothing():
            lines.append("error: --nntr-impl skipped every golden, so nothing was compared")
        if lines:
            terminalreporter.section("nntr")
        for line in lines:
            terminalreporter.line(line)

    def _compared_nothing(self) -> bool:
        return bool(self.skipped) and not self.judged


class GoldenFile(pytest.File):
    suite: GoldenSuite

    def collect(self) -> Iterator[pytest.Item]:
        item = GoldenItem.from_parent(self, name=self.path.stem)
        item.suite = self.suite
        yield item


class GoldenItem(pytest.Item):
    suite: GoldenSuite

    def runtest(self) -> None:
        judged = "nothing"
        try:
            result = examine(self.path, self.suite.candidate, self.suite.options).result
            judged = coverage(result)
        except NotApplicable as error:
            pytest.skip(str(error))
        finally:
            self.user_properties.append((SCOPE, judged))
        if not result.passed:
            raise AssertionError(report(result))
        self.add_report_section("call", "nntr", report(result))
        if result.echo:
            self.warn(pytest.PytestWarning(f"the candidate merely echoes {self.path.name}"))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, AssertionError | InputError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"golden {self.name}"
