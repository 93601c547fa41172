"""`pytest --nntr goldens/`: one test per golden. Without the option, nothing happens."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from nntr.errors import InputError, NotApplicable

_GOLDENS = pytest.StashKey[set[Path]]()
_PASSED_ON: dict[str, dict[str, Any]] = {
    "run": {"metavar": "COMMAND"},
    "impl": {"metavar": "MODULE:NAME"},
    "holds": {"metavar": "LAYER/TENSOR", "action": "append"},
    "timeout": {"type": float},
    "precision": {},
    "tolerance": {"type": float},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nntr", "Keras parity")
    group.addoption("--nntr", action="append", metavar="PATH", help="verify these goldens")
    for name, settings in _PASSED_ON.items():
        group.addoption(f"--nntr-{name}", help=f"as `nntr verify --{name}`", **settings)


def pytest_configure(config: pytest.Config) -> None:
    if not (named := config.getoption("nntr")):
        return
    from nntr.trace.files import find_goldens

    paths = [(config.invocation_params.dir / path).resolve() for path in named]
    try:
        config.stash[_GOLDENS] = set(find_goldens(paths))
    except InputError as error:
        raise pytest.UsageError(str(error)) from error
    # With no test paths on the command line, the goldens are all that runs.
    given = config.args if config.args_source == pytest.Config.ArgsSource.ARGS else []
    config.args = list(dict.fromkeys([*given, *map(str, paths)]))


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path in parent.config.stash.get(_GOLDENS, ()):
        return GoldenFile.from_parent(parent, path=file_path)
    return None


class GoldenFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield GoldenItem.from_parent(self, name=self.path.stem)


class GoldenItem(pytest.Item):
    def runtest(self) -> None:
        from nntr.api import assert_parity
        from nntr.report import report

        options = {name: self.config.getoption(f"nntr_{name}") for name in _PASSED_ON}
        try:
            result = assert_parity(self.path, **{k: v for k, v in options.items() if v is not None})
        except NotApplicable as error:
            pytest.skip(str(error))
        self.add_report_section("call", "nntr", report(result))
        if result.echo:
            self.warn(pytest.PytestWarning(f"the candidate merely echoes {self.path.name}"))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, AssertionError | InputError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"golden {self.name}"
