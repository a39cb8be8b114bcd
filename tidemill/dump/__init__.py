"""Full dumps and rebuilds, as passes of tasks that need no shuffle."""
