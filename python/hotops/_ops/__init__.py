"""The public ops. Each allocates its result and calls `torch.ops.hotops`, which checks everything.

Result shapes are built from slices, so that a tensor of the wrong rank reaches those checks.
"""
