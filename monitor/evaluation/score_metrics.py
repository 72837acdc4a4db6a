"""A window's metrics about its scores: prior, threshold, calibration, drift and label-free performance."""

import numpy as np

from monitor.evaluation.period_analysis import PeriodAnalysis
from monitor.evaluation.thresholds import compute_threshold_metrics
from monitor.labels.corrected_counts import CorrectedCounts
from monitor.results import CalibrationMetrics, DriftMetrics, ExpectedMetrics, PriorMetrics, WindowMetrics
from monitor.stats import calibration, drift, prior
from monitor.stats.intervals import Estimate
from monitor.time_utils import Period, hour_to_datetime


def compute_score_metrics(corrected_counts: CorrectedCounts, period: Period, reference: Period | None) -> WindowMetrics:
    """Return the window of `period` with only the metrics about its scores."""
    analysis = PeriodAnalysis(
        corrected_counts, period, PeriodAnalysis(corrected_counts, reference) if reference else None
    )
    return WindowMetrics(
        start=hour_to_datetime(period.start),
        end=min(hour_to_datetime(period.end), corrected_counts.at),
        prior=_compute_prior_metrics(analysis),
        threshold=compute_threshold_metrics(analysis),
        calibration=_compute_calibration_metrics(analysis),
        drift=_compute_drift_metrics(analysis),
        expected=_compute_expected_metrics(analysis),
        undefined=_explain_undefined_label_free_metrics(analysis),
    )


def _explain_undefined_label_free_metrics(analysis: PeriodAnalysis) -> dict[str, str]:
    if not analysis.histogram or analysis.mixture_fit.prior.value is not None:
        return {}
    if not analysis.reference:
        reason = "There is no reference to compare the scores with yet."
    elif analysis.mixture_fit.has_drifted:
        reason = "The scores have drifted too far from the reference's to estimate this without labels."
    elif analysis.mixture_fit.misfit is not None:
        reason = "These rows' scores alone say too little about the share of positives."
    else:
        reason = "Too few rows here, or labels in the reference, to estimate this from the scores."
    return dict.fromkeys(("label_free_prior", "expected_precision", "expected_recall"), reason)


def _compute_prior_metrics(analysis: PeriodAnalysis) -> PriorMetrics:
    return PriorMetrics(
        labelled=analysis.labelled_prior,
        label_free=analysis.mixture_fit.prior,
        recalibration_factor=prior.estimate_ratio(analysis.current_prior, analysis.training_prior),
        odds_factor=analysis.odds_factor,
        misfit=analysis.mixture_fit.misfit,
        estimates_disagree=prior.are_intervals_disjoint(analysis.labelled_prior, analysis.mixture_fit.prior),
    )


def _compute_calibration_metrics(analysis: PeriodAnalysis) -> CalibrationMetrics:
    if not analysis.histogram:
        return CalibrationMetrics()
    calibrator = analysis.preferred_calibrator
    return CalibrationMetrics(
        error=calibration.estimate_calibration_error(analysis.histogram, analysis.grid),
        platt=analysis.platt_calibrator,
        isotonic=analysis.isotonic_calibrator,
        preferred=None if calibrator is None else "platt" if calibrator is analysis.platt_calibrator else "isotonic",
    )


def _compute_drift_metrics(analysis: PeriodAnalysis) -> DriftMetrics:
    if histograms := analysis.aligned_histograms:
        return DriftMetrics(
            psi=drift.compute_psi(*histograms),
            distance=drift.compute_ks_statistic(*histograms),
            distribution=drift.compute_score_bands(*histograms),
        )
    return DriftMetrics(distribution=drift.compute_score_bands(analysis.histogram, None) if analysis.histogram else ())


def _compute_expected_metrics(analysis: PeriodAnalysis) -> ExpectedMetrics:
    histogram, reference = analysis.histogram, analysis.reference
    if not (histogram and reference and reference.histogram and reference.most_flexible_calibrator):
        return ExpectedMetrics()
    cells = analysis.corrected_counts.get_summed_scores(analysis.period)
    flagged_weights = np.zeros(len(histogram.bins))
    np.add.at(flagged_weights, np.searchsorted(histogram.bins, cells["bin"]), cells["weight"] * cells["flagged"])
    probabilities = calibration.calibrate_scores(
        reference.most_flexible_calibrator, histogram.mean_scores, analysis.grid
    )
    # The calibrator was fitted to the reference's observed prior, so that prior has no sampling error here.
    odds_ratio = prior.estimate_odds_ratio(analysis.mixture_fit.prior, Estimate(reference.labelled_prior.value))
    precision, recall = prior.estimate_expected_precision_recall(
        probabilities, histogram.weights, flagged_weights, odds_ratio, reference.histogram.effective_positives
    )
    return ExpectedMetrics(precision=precision, recall=recall)
