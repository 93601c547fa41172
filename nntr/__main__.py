"""Start the `nntr` command."""

import gc


def main() -> None:
    # Imports make many objects and no garbage. Searching those, now and at exit, takes a tenth
    # of a small verdict's time.
    gc.disable()
    from nntr.ui.cli import nntr
    from nntr.ui.command import run

    gc.freeze()
    gc.enable()
    run(nntr)


if __name__ == "__main__":
    main()
