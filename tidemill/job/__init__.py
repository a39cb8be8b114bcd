"""Job files and site profiles: reading them, and finding their mistakes."""

from tidemill.job.load import load_job
from tidemill.job.model import Job

__all__ = ["Job", "load_job"]
