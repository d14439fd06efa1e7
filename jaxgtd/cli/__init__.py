"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

from jaxgtd.cli.app import main as main

__all__: list[str] = []
