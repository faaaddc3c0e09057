"""`python -m parity_cli`."""

from parity_cli.cli.main import main

main()
