"""For spark-submit: spark-submit [ITS OPTIONS] scripts/submit.py full JOB --on spark ..."""

from tidemill.cli import main

main()
