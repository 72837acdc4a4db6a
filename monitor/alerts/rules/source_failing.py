"""SourceFailing: consecutive ticks fail, or many rows are missing from the source."""

from datetime import datetime, timedelta

from monitor.alerts.tracker import HoldPolicy
from monitor.formatting import format_datetime
from monitor.results import AlertKey, Explanation

ALERT_KEY = AlertKey("SourceFailing")
HOLD_POLICY = HoldPolicy(pending_count=3, pending_duration=timedelta(minutes=2))  # Policy: outlasts a database restart.
_MAX_ERROR_LENGTH = 500  # Policy: characters of the error that a notification quotes.


def explain_failure(error: str, failing_since: datetime, *, is_evaluated: bool) -> Explanation:
    """`is_evaluated` is True if rows are missing from the source, but new rows are still evaluated."""
    if is_evaluated:
        return Explanation(
            f"{error} New rows are still being watched.",
            "If a load was interrupted, run it again. If the rows were deleted on purpose, nothing needs doing: "
            "this warning ends a week after the loss.",
        )
    return Explanation(
        f"Every evaluation since {format_datetime(failing_since)} has failed, so this model is not being watched. "
        f"The last error: {error[:_MAX_ERROR_LENGTH]}",
        "Check the database and the tables that the config names; `recall-monitor validate` tests them. "
        "The monitor keeps trying and catches up by itself. Until then, firing alerts stay firing.",
    )
