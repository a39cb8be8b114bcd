# One machine, no servers. Without `store`, the tables live in .tidemill beside the job file.
worker:
  threads: 2
