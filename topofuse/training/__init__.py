"""What a trainer needs around its loop."""
