"""What a job keeps in its store. `layout` names every key and cell, and `values` their content."""
