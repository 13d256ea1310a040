"""Cuts the vocabulary into slabs that fit a workspace."""

MIB = 2**20


def default_workspace(trained_weights: int) -> float:
    """Bytes for the exponentials. A trained head gets what a float32 buffer for its gradient would take on top."""
    return 192 * MIB + 4 * trained_weights if trained_weights else 224 * MIB


def cut_vocabulary(vocab_size: int, granule: int, column_bytes: float, workspace: float) -> list[range]:
    """Slabs of at least one granule. The last is as wide as fits, since the backward pass reuses it."""
    granules = -(-vocab_size // granule)
    fitting = max(1, int(min(workspace / (column_bytes * granule), granules)))
    rest = granules - fitting
    count = -(-rest // fitting)
    edges = [index * rest // count * granule for index in range(count)] + [rest * granule, vocab_size]
    return [range(start, stop) for start, stop in zip(edges, edges[1:], strict=False)]
