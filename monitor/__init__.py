"""Pages when a live classifier stops catching its rare class."""
