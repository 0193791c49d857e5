"""Release tests in Ray's format: expanding, validating and running them."""
