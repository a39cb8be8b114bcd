"""Types, records, changes and the checked job. It knows nothing of YAML or of stores."""
