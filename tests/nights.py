"""A folder of made-up days, and what the registry says of the nights that learnt them."""

from datetime import date, timedelta

from crossfuse.jobs.demos.clicks import drifting_clicks, write_day
from crossfuse.pipeline.tracking.aliases import Registry

FIRST = date(2026, 1, 1)


def day(number):
    return FIRST + timedelta(number - 1)


def with_column(table, column, values):
    return table.set_column(table.schema.get_field_index(column), column, [values])


class Days:
    def __init__(self, root, rows):
        self.root, self.rows = root, rows

    def clicks(self, number):
        return drifting_clicks(FIRST, day(number), self.rows)

    def write(self, number, table=None, is_finished=True):
        table = self.clicks(number) if table is None else table
        return write_day(self.root, day(number), table, is_finished)


def ancestry(name):
    """The champion's versions, from the one that was trained from the start."""
    registry = Registry(name)
    versions = [registry.version(registry.aliases()["champion"])]
    while (parent := versions[0].tags.get("parent", "none")) != "none":
        versions.insert(0, registry.version(parent))
    return versions


def learnt_days(name):
    """By their numbers, in a list for each version."""
    return [
        [(date.fromisoformat(text) - FIRST).days + 1 for text in version.tags["days"].split(",")]
        for version in ancestry(name)
    ]
