"""The one harness that every op's test goes through: see `check`."""

from harness.call import Call
from harness.checks import check, check_refused

__all__ = ["Call", "check", "check_refused"]
