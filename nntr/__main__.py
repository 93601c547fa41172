from nntr.ui.cli import main

main()
