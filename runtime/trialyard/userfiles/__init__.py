"""Reading the YAML files that users write, with a line number for every mistake."""
