"""Finds the packages. Three of them lie outside `tidemill/`, which setup.cfg cannot say."""

from setuptools import find_packages, setup

ELSEWHERE = {
    "tidemill.containers": "containers",
    "tidemill.executors": "executors",
    "tidemill.example": "jobs/catalog",
}

setup(
    packages=[*find_packages(include=["tidemill", "tidemill.*"]), *ELSEWHERE],
    package_dir={"tidemill": "tidemill", **ELSEWHERE},
)
