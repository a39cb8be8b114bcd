"""A cluster of several hosts, in network namespaces, and the faults that a job must outlive."""
