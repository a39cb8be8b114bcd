"""What the commands do, apart from dumps and streams."""
