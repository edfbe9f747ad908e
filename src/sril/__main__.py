from sril.cli import main

main()
