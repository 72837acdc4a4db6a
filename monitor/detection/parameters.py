"""The constants of the reference selection and of the recall detector.

Derived     follows from another value or from the method.
Calibrated  tuned by hand on simulated streams. No script reproduces the tuning; after a change, measure the false
            pages and the delays with `python -m tests.benchmarks.detection`.
Policy      a choice of behavior or of resource use, which no measurement determines.

LLR is a log-likelihood ratio, in nats. The constants of the label-delay estimators are in `monitor.labels`.
"""

from monitor.time_utils import HOURS_PER_DAY

# Derived: added to a denominator that can be 0. It is negligible against any count.
EPSILON = 1e-12

# Reference selection

# Policy: a reference starts at the minimum length and is extended in steps of that length to REFERENCE_DAYS; or to
# the maximum, while a class has fewer than REFERENCE_MIN_POSITIVES.
REFERENCE_MIN_DAYS, REFERENCE_DAYS, REFERENCE_MAX_DAYS = 14, 28, 84
REFERENCE_MIN_POSITIVES = 30
# Policy: rows before a longer gap are trial traffic, and are excluded, if they are less than this fraction of all rows.
TRIAL_TRAFFIC_GAP_DAYS, TRIAL_TRAFFIC_MAX_FRACTION = 7, 0.01
# Policy: leading days without labels are excluded if they exceed both this number and this many gaps between positives.
UNLABELED_START_DAYS, UNLABELED_START_GAPS = 2, 10
# Calibrated: the reference is not extended over days whose recall is lower by this many standard errors.
REFERENCE_DROP_Z = 2.5

# Baseline

# Policy: the lowest healthy recall is this multiple of the reference's, less one standard error.
MIN_HEALTHY_RECALL_RATIO = 0.9
# Calibrated: the alternative hypotheses, as multiples of the lowest healthy recall. The largest drop is last.
DROP_RECALL_RATIOS = (0.8, 0.55, 0.15)
# Calibrated: the bounds on the null hypothesis of a recovery, as multiples of the recall that counts as recovered.
INCIDENT_RECALL_RATIOS = (0.5, 0.75)
# Calibrated: a class with fewer effective true positives in the reference is not tested.
BASELINE_MIN_TRUE_POSITIVES = 2.5
# Calibrated: the bounds on the correlation between the outcomes of two positives of the same day.
MIN_INTRADAY_CORRELATION, MAX_INTRADAY_CORRELATION = 0.02, 0.5
# Calibrated: an estimated cluster size up to the minimum is treated as 1, since independent positives can reach it.
# The estimate from the outcomes is multiplied by the factor.
MIN_CLUSTER_SIZE, OUTCOME_CLUSTER_FACTOR = 1.25, 1.2
# Calibrated: cases span two days if the von Neumann ratio of the hourly outcomes, which is 1 for independent ones,
# is below the maximum, and the expected sum of squared differences is above the minimum.
LONG_CASE_MAX_RATIO, LONG_CASE_MIN_VARIANCE = 0.4, 20
# Calibrated: at most one day in this many is trimmed as a burst of false negatives, if its robust z-score exceeds this.
DAYS_PER_TRIMMED_DAY, TRIMMED_DAY_Z = 9, 2.5
# Derived: the standard deviation of a normal distribution over its median absolute deviation (1.48), rounded.
MAD_TO_STANDARD_DEVIATION = 1.5
# Calibrated: the lower bound on the between-day coefficient of variation of the prior.
MIN_PRIOR_CV = 0.25
# Policy: the size of the earlier fits that are kept for the next rule that evaluates the same days.
FIT_CACHE_BYTES = 4_000_000

# Expected counts

# Calibrated: if more of the flagged rows' labels are overdue, a stall is assumed; unless the false negatives of the
# latest STALL_WINDOW_BLOCKS significantly exceed this multiple of their expectation.
STALL_OVERDUE_FRACTION, STALL_WINDOW_BLOCKS, STALL_MAX_FALSE_NEGATIVE_RATIO = 0.6, 30, 1.75
# Calibrated: the number of expected negative labels above which faster label arrival is measured.
SPEEDUP_MIN_EXPECTED_LABELS = 5

# Firing

# Policy: the longest run of days that is tested, unless the maturity needs more.
LOOKBACK_DAYS = 120
# Calibrated: the LLR that fires at a budget of one false page a year, for a run of days and for a single block.
FIRING_LLR_THRESHOLD, SUDDEN_DROP_LLR_THRESHOLD = 4.5, 8.2
# Calibrated: a budget above 1 lowers the thresholds by only this fraction of its logarithm.
LARGE_BUDGET_SLOPE = 0.6
# Calibrated: subtracted from the LLR of the smallest drop, which noise or an overestimated reference often matches.
SMALL_DROP_LLR_PENALTY = 1.5
# Calibrated: the cap on one day's LLR; and the cap if no true positives are missing, as in a burst of new positives.
MAX_DAILY_LLR, MAX_BURST_DAILY_LLR = 3.0, 1.5
# Calibrated: retention is at least the observed over the expected positives, less this offset.
POSITIVE_RATIO_OFFSET = 0.65
# Calibrated: a day's cap rises from the burst cap as its retention decreases from the start over the width.
DAILY_CAP_RETENTION_START, DAILY_CAP_RETENTION_WIDTH = 0.95, 0.25
# Calibrated: the bound on the count term of the LLR. The term is 0 at the start retention, and reaches the bound if the
# retention is lower by the width and the false negatives exceed their expectation by FALSE_NEGATIVE_EXCESS_WIDTH.
MAX_TRUE_POSITIVE_LLR, RUN_RETENTION_START, RUN_RETENTION_WIDTH, FALSE_NEGATIVE_EXCESS_WIDTH = 0.8, 0.75, 0.2, 0.25
# Policy: a decrease of the prior is estimated from the true positives of this many preceding days.
PRIOR_WINDOW_DAYS = 7

# Resolving

# Calibrated: the LLR that resolves an incident.
RECOVERY_LLR_THRESHOLD = 4.9
# Policy: a recovery needs a run of at least this many days after the day of the page.
RECOVERY_MIN_DAYS = 2
# Calibrated: true positives have recovered if they reach this fraction of their expectation, and exceed the incident's
# level by this z-score, given this between-day coefficient of variation.
RECOVERY_TRUE_POSITIVE_FRACTION, RECOVERY_TRUE_POSITIVE_Z, RECOVERY_PRIOR_CV = 0.8, 4, 0.3
# Calibrated: consecutive days with no false negatives are ignored if more than this many were expected.
MAX_MISSING_FALSE_NEGATIVES = 3
# Policy: a longer gap between false negatives, which a weekly batch does not cause, interrupts a recovery,
# if at least this many were expected in it.
MAX_FALSE_NEGATIVE_GAP_HOURS, GAP_MIN_EXPECTED_FALSE_NEGATIVES = 8 * HOURS_PER_DAY, 6

# Slices

# Policy: the fraction of the false-page budget that the slices get, and the interval between their evaluations.
SLICE_BUDGET_FRACTION, SLICE_INTERVAL_HOURS = 0.3, 6
# Policy: the limit on slice values times classes. The series with the most false negatives are tested.
MAX_SLICE_SERIES = 2000
# Calibrated: a slice can fire only with more false negatives than this above those of the lowest healthy recall.
SLICE_MIN_EXCESS_FALSE_NEGATIVES = 2.5
# Calibrated: a slice's estimates are shrunk to the overall ones by this many positives, and its standard error is
# multiplied by the factor, since some of many slices have an overestimated reference recall.
SLICE_PRIOR_POSITIVES, SLICE_STANDARD_ERROR_FACTOR = 2, 1.75

# Forecast

# Policy: the forecast fits a baseline to this many recent days, and simulates a drop that begins at this hour (UTC).
FORECAST_BASELINE_DAYS, FORECAST_ONSET_HOUR_OF_DAY = 56, 12
