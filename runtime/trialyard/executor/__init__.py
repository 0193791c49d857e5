"""A sweep's driver: the controller, which decides, and the shell, which carries its decisions out."""
