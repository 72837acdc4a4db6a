"""The alert rules of NannyML and Evidently, re-implemented on counts: recall by UTC day against the reference.

Each day is evaluated once, at its end, with all of its labels, which favours these rules if labels are delayed.
"""

import numpy as np


def compute_daily_recall(counts, period):
    """Return each day's recall, which is NaN without positives, and its number of positives."""
    labels = counts.get_labels(period)
    positives = labels[labels["label"] == 1]
    day = (positives["hour"] - period.start) // 24
    positive_count = np.bincount(day, positives["row_count"], len(period.day_range))
    true_positive_count = np.bincount(day, positives["row_count"] * (positives["decision"] == 1), len(period.day_range))
    return np.divide(
        true_positive_count, positive_count, out=np.full(len(positive_count), np.nan), where=positive_count > 0
    ), positive_count


def apply_nannyml_rule(recall, positive_count, reference_days):
    """Mark the days whose recall is more than three standard deviations below the mean of the reference's days."""
    reference = recall[:reference_days]
    return recall < np.nanmean(reference) - 3 * np.nanstd(reference)


def apply_evidently_rule(recall, positive_count, reference_days):
    """Mark the days whose recall is more than 20% below the reference's."""
    reference = np.nansum((recall * positive_count)[:reference_days]) / positive_count[:reference_days].sum()
    return recall < 0.8 * reference


def find_alert_hours(rule, counts, period, reference_days):
    """Return the hours at which `rule` starts to fire. Consecutive days count as one alert, which favours the rule."""
    is_alerting = rule(*compute_daily_recall(counts, period), reference_days)
    is_alerting[:reference_days] = False
    return period.start + 24 * (1 + np.flatnonzero(is_alerting[1:] & ~is_alerting[:-1]) + 1)


RULES = (apply_nannyml_rule, apply_evidently_rule)
