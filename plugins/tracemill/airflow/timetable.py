"""A schedule that makes up for nothing. Airflow's own runs the last missed slot at once, for days of GPU time."""

from datetime import timedelta

import pendulum
from airflow.timetables.base import DagRunInfo, DataInterval, TimeRestriction
from airflow.timetables.trigger import CronTriggerTimetable

_GRACE = timedelta(minutes=10)  # for a scheduler that is busy or restarting


class SkipMissedSlots(CronTriggerTimetable):
    def next_dagrun_info(
        self, *, last_automated_data_interval: DataInterval | None, restriction: TimeRestriction
    ) -> DagRunInfo | None:
        if not restriction.catchup:  # a backfill asks for the past
            recent = pendulum.now("UTC") - _GRACE
            restriction = restriction._replace(earliest=max(recent, restriction.earliest or recent))
        return super().next_dagrun_info(
            last_automated_data_interval=last_automated_data_interval, restriction=restriction
        )
