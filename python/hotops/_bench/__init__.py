"""Benchmarks: ops and models, beside their peers and the limits of the device."""
