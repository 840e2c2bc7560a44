"""`python -m flatgrad` is the command line."""

from flatgrad.cli import main

main()
