"""The scheduling core. Events go in, with the time as a value; decisions come out. No I/O."""
