"""The GitHub Actions job summary and annotations."""

from gradsnap.results import Report


def publish(reports: list[Report]) -> None:
    pass
