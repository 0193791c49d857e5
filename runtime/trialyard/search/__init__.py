"""Trial policies: which configuration to try next, and whether a trial should go on."""
