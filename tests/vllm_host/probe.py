"""A worker extension that counts hotops' launches inside a server."""

from collections import Counter

from hotops import _control


class Probe:
    def start_counting(self):
        _control.ask("begin_trace", None)

    def launches(self):
        return dict(Counter(launch["op"] for launch in _control.ask("end_trace")))
