"""Run the command as ``python -m regformula``."""

from regformula.cli import main

raise SystemExit(main())
