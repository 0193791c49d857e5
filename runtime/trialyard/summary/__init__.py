"""An experiment as the plain data that its pages draw, in the dashboard and in the stored report alike."""
