"""Only for `tidemill demo`, which finds this job as a package. Other jobs need no such file."""
