from nntr.cli import main

main()
