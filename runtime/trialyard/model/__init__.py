"""Values that every other part shares: quantities, requests, options, limits and errors."""
