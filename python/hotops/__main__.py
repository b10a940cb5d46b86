"""`python -m hotops` is the `hotops` command."""

from hotops._cli import main

raise SystemExit(main())
