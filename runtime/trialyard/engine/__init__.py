"""Everything that touches Ray: node launch, placement groups and actors."""
