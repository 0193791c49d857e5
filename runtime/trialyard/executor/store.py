"""The name that format 1 gave a trial's row. It stays so that plain `pickle` loads what users saved then."""


class Row:
    """Unpickling gives it its fields, and `Trial.__setstate__` in storage/results.py reads them."""
