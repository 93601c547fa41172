"""Input past these limits is refused before anything large is allocated."""

from nntr.errors import require

TEXT_BYTES = 16 << 20  # an INI file, or a model's JSON description
LAYERS = 20_000
TENSOR_VALUES = 1 << 28
ITERATIONS = 100_000
UNPACKED_BYTES = 4 << 30  # all arrays of a .keras, .npz or .h5 file


def within(limit: int, amount: int, what: str) -> None:
    require(amount <= limit, f"{amount:,} {what} is past the limit of {limit:,}")
