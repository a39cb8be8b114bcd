"""A reader polls a feed, and a worker's threads apply what it read."""
