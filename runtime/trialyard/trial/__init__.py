"""What runs beside the user's code. Nothing here imports Ray."""
