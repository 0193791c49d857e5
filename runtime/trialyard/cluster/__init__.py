"""Starting, finding and stopping clusters."""
