"""`hotops bench`."""

import typer

from hotops._cli import bench_ops

app = typer.Typer(help="Time hotops beside its peers and the limits of this machine.")
app.command("ops")(bench_ops.bench_ops)
