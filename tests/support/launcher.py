"""`python -m tests.support.launcher FILE ARGUMENTS` runs a command with its clock ahead by the seconds in FILE."""

import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import apscheduler.schedulers.base

import monitor.time_utils
from monitor.cli import main

if __name__ == "__main__":
    offset_path = Path(sys.argv.pop(1))

    class OffsetDatetime(datetime):
        @classmethod
        def now(cls, tz=UTC):
            return datetime.now(tz) + timedelta(seconds=float(offset_path.read_text()))

    monitor.time_utils.datetime = apscheduler.schedulers.base.datetime = OffsetDatetime
    main()
