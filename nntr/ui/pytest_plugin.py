"""`pytest --nntr goldens/`: one test per golden. Without the option, nothing happens."""

from pathlib import Path

import pytest

from nntr.errors import InputError
from nntr.options import FLAGS, typed_options


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("nntr", "Keras parity")
    group.addoption("--nntr", action="append", metavar="PATH", help="Verify these goldens.")
    for name, flag in FLAGS.items():
        group.addoption(
            f"--nntr-{name}",
            action="append" if flag.repeatable else "store",
            type=str if flag.type is Path else flag.type,  # xdist sends no Path to its workers
            metavar=flag.metavar,
            help=flag.help,
        )


def pytest_configure(config: pytest.Config) -> None:
    values = {name: config.getoption(f"nntr_{name}") for name in FLAGS}
    if not (named := config.getoption("nntr")):
        # Such a gate would run no port, and pass.
        for name in ("run", "impl"):
            if values[name] is not None and _is_typed(config, f"--nntr-{name}"):
                raise pytest.UsageError(f"--nntr-{name} needs goldens: name them with --nntr")
        return
    from nntr.trace.files import find_goldens
    from nntr.ui.pytest_suite import GoldenSuite

    try:
        goldens = find_goldens((config.invocation_params.dir / path).resolve() for path in named)
        config.pluginmanager.register(GoldenSuite(goldens, typed_options(values)))
    except InputError as error:
        raise pytest.UsageError(str(error)) from error
    # `pytest --nntr goldens/` runs the goldens alone. In addopts, the option only adds them.
    if _is_typed(config, "--nntr") and config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args = []


def _is_typed(config: pytest.Config, option: str) -> bool:
    return any(str(word).partition("=")[0] == option for word in config.invocation_params.args)
