"""Feature encoding, the learners, the resampling that each remedy applies, and checks of SMOTE's output."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from imblearn.over_sampling import SMOTE, SVMSMOTE, BorderlineSMOTE, RandomOverSampler
from imblearn.under_sampling import RandomUnderSampler
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

from monitor.errors import DataError
from monitor.formatting import format_percent
from monitor.remedies.examples import Mask, Split
from monitor.remedies.result import MOVED_THRESHOLD, SmoteCheck
from monitor.stats.intervals import Floats

Indexes = NDArray[np.intp]

UNUSED_FEATURE = "unused"
# Policy: results are reproducible.
RANDOM_SEED = 0
# Policy: a text column is numeric if this fraction of its distinct values parse as numbers. The rest are missing.
_MIN_NUMERIC_FRACTION = 0.9
# Derived: larger values are treated as missing, so that sums of squares stay finite in float64.
_MAX_FEATURE_MAGNITUDE = 1e100
# Policy: rarer categories are merged into one. Above the limits on one-hot columns, target encoding is used.
_MIN_CATEGORY_ROWS, _MAX_ONE_HOT_COLUMNS, _MAX_TOTAL_ONE_HOT_COLUMNS = 5, 20, 80
# Policy: imbalanced-learn's defaults for `k_neighbors` and `m_neighbors`.
_SMOTE_K_NEIGHBOURS, _SMOTE_M_NEIGHBOURS = 5, 10
# Policy: the sample size for each class in the SVM fit, and for each SMOTE check; both take quadratic time.
_MAX_SAMPLE_ROWS = 2000
# Policy: the neighbourhood sizes of the SMOTE checks, and the failed fraction above which they warn.
_VOTING_NEIGHBOURS, _CLOSE_NEIGHBOURS, _SMOTE_WARNING_FRACTION = 9, 3, 0.15


class TrainingSet(NamedTuple):
    points: Floats  # shape (n_rows, n_columns)
    labels: Mask
    weights: Floats | None = None

    @property
    def prior(self) -> float:
        return float(np.average(self.labels, weights=self.weights))


class NoSeedsError(Exception):
    """A SMOTE variant found no borderline positive to interpolate from."""


def encode_features(splits: dict[str, Split]) -> tuple[dict[str, Floats], dict[str, str]]:
    """Encode the features as numbers. Every encoder is fitted on the first split, "train", only.

    Returns:
        A matrix of shape (n_rows, n_columns) for each split, and each feature's kind: "numeric", "categorical", or
        `UNUSED_FEATURE` if all its encoded columns are constant in the training split.

    Raises:
        DataError: Every feature is unused.
    """
    labels = splits["train"].labels
    train = slice(len(labels))
    table = pd.concat([split.features for split in splits.values()], ignore_index=True)
    numeric_values = {name: _parse_numeric_feature(table[name], train) for name in table}
    categorical_count = sum(values is None for values in numeric_values.values())
    max_one_hot = min(_MAX_ONE_HOT_COLUMNS, _MAX_TOTAL_ONE_HOT_COLUMNS // max(categorical_count, 1))
    columns, kinds = [], {}
    for name, values in numeric_values.items():
        encoded = (
            _encode_categorical(table[name], labels, max_one_hot) if values is None else _encode_numeric(values, train)
        )
        varying = [column for column in encoded.T if np.ptp(column[train])]
        kinds[name] = UNUSED_FEATURE if not varying else "categorical" if values is None else "numeric"
        columns += varying
    if not columns:
        raise DataError(
            "training.examples.features has no usable column: in the training split each is empty, constant, or text "
            f"with no value in at least {_MIN_CATEGORY_ROWS} rows."
        )
    ends = np.cumsum([len(split.labels) for split in splits.values()])
    return dict(zip(splits, np.split(np.stack(columns, axis=1), ends[:-1]), strict=True)), kinds


def fit_learner(learner: str, rows: TrainingSet) -> Callable[[Floats], Floats]:
    """Fit `learner`, "logistic" or "boosting", and return a function from points to probabilities of a positive."""
    if learner == "logistic":
        model = LogisticRegression(max_iter=1000)
    else:
        # Unregularized leaves overfit a rare class, and any remedy would then win merely by regularizing them.
        model = HistGradientBoostingClassifier(
            max_leaf_nodes=15, l2_regularization=10, early_stopping=False, random_state=RANDOM_SEED
        )
    weights = rows.weights
    model.fit(rows.points, rows.labels, None if weights is None or not np.ptp(weights) else weights / weights.mean())
    return lambda points: model.predict_proba(points)[:, 1]


def check_smote(original: TrainingSet, resampled: TrainingSet) -> dict[str, SmoteCheck]:
    """Check for SMOTE's two failure modes by nearest-neighbour votes on a sample.

    "noisy_seeds" is the fraction of positives that are probably mislabelled, and "new_among_negatives" the fraction of
    synthetic points in regions of negatives. In `resampled`, the synthetic points follow the rows of `original`.
    """
    points, labels, positives = original.points, original.labels, np.flatnonzero(original.labels)
    seeds = _sample_indexes(positives)
    is_isolated = ~labels[_find_neighbours(points, points[seeds], _VOTING_NEIGHBOURS, seeds)].any(axis=1)
    is_noisy = is_isolated & _is_negative_by_balanced_vote(original, points[seeds], positives.searchsorted(seeds))

    synthetic = resampled.points[_sample_indexes(np.arange(len(points), len(resampled.points)))]
    neighbour_labels = labels[_find_neighbours(points, synthetic, _VOTING_NEIGHBOURS)]
    is_voted_negative = (neighbour_labels.mean(axis=1) < 0.5) & _is_negative_by_balanced_vote(original, synthetic)
    # The balanced vote is positive everywhere between small clusters of positives. There, a point fails if its nearest
    # positive is in a cluster and its closest neighbours are all negative.
    nearest_positives = positives[_find_neighbours(points[positives], synthetic, 1)[:, 0]]
    is_near_cluster = labels[_find_neighbours(points, points[nearest_positives], 1, nearest_positives)[:, 0]]
    is_between_clusters = is_near_cluster & ~neighbour_labels[:, :_CLOSE_NEIGHBOURS].any(axis=1)
    return {
        "noisy_seeds": _make_smote_check(
            is_noisy,
            "of the positives that SMOTE starts from look like label noise, and it multiplies them. "
            "Check those labels, or find features that set them apart.",
        ),
        "new_among_negatives": _make_smote_check(
            is_voted_negative | is_between_clusters,
            "of SMOTE's new points land among negatives, which teaches the model false alarms.",
        ),
    }


def _parse_numeric_feature(column: pd.Series, train: slice) -> Floats | None:
    """Return the values of `column`, with NaN where missing or unparsable, or None if it is categorical."""
    if pd.api.types.is_numeric_dtype(column):
        return np.asarray(column, np.float64)
    codes, texts = pd.factorize(column.map(str, na_action="ignore"))
    parsed = np.append(pd.to_numeric(texts.to_numpy(object), errors="coerce"), np.nan)  # NULL has code -1
    is_unparsable = np.isnan(parsed[np.unique(codes[train][codes[train] >= 0])])
    return None if is_unparsable.sum() > (1 - _MIN_NUMERIC_FRACTION) * len(is_unparsable) else np.asarray(parsed[codes])


def _encode_numeric(values: Floats, train: slice) -> Floats:
    """Return the standardized values with the median imputed, and a missing-value indicator, shape (n_rows, 2)."""
    column = np.where(np.abs(values) < _MAX_FEATURE_MAGNITUDE, values, np.nan)[:, None]
    imputed = SimpleImputer(strategy="median", keep_empty_features=True).fit(column[train]).transform(column)
    return np.hstack([_standardize_column(imputed, train), np.isnan(column)])


def _encode_categorical(column: pd.Series, labels: Mask, max_one_hot: int) -> Floats:
    """Return one-hot columns, or one target-encoded column above `max_one_hot` categories. NULL is a category."""
    train = slice(len(labels))
    codes = pd.factorize(column.map(str, na_action="ignore"), use_na_sentinel=False)[0]
    is_frequent = np.bincount(codes[train], minlength=codes.max() + 1) >= _MIN_CATEGORY_ROWS
    codes = np.where(is_frequent[codes], codes + 1, 0)
    if is_frequent.sum() <= max(max_one_hot, 2):
        encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        return np.asarray(encoder.fit(codes[train, None]).transform(codes[:, None]))
    # Ordered target statistics (Prokhorenkova et al. 2018, "CatBoost"): a row is encoded from the labels of earlier
    # training rows only. scikit-learn's TargetEncoder uses shuffled folds, which include later labels.
    counts = pd.DataFrame({"rows": 1.0, "positives": labels.astype(float)}).reindex(range(len(codes)), fill_value=0.0)
    earlier = counts.groupby(codes).cumsum() - counts
    lift = (earlier["positives"] + 1) / (earlier["rows"] * labels.mean() + 1)
    return _standardize_column(np.log(lift.to_numpy())[:, None], train)


def _standardize_column(column: Floats, train: slice) -> Floats:
    return np.asarray(StandardScaler().fit(column[train]).transform(column))


def _sample_indexes(indexes: Indexes, max_count: int = _MAX_SAMPLE_ROWS) -> Indexes:
    return np.random.default_rng(RANDOM_SEED).permutation(indexes)[:max_count]


def _make_neighbour_search(count: int) -> Any:
    """Return a search for `count` neighbours plus the query point itself. Trees are slower above a few columns."""
    return NearestNeighbors(n_neighbors=count + 1, algorithm="brute")


def _find_neighbours(points: Floats, queries: Floats, count: int, query_indexes: Indexes | None = None) -> Indexes:
    """Return the indexes of each query's nearest `points`, nearest first, shape (n_queries, count).

    If the queries are among `points`, `query_indexes` gives their indexes, and each is excluded from its own result.
    """
    indexes: Indexes = _make_neighbour_search(count).fit(points).kneighbors(queries, return_distance=False)
    if query_indexes is not None:
        order = np.argsort(indexes == query_indexes[:, None], axis=1, kind="stable")
        indexes = np.take_along_axis(indexes, order, axis=1)
    return indexes[:, :count]


def _is_negative_by_balanced_vote(rows: TrainingSet, queries: Floats, positive_ranks: Indexes | None = None) -> Mask:
    """Classify `queries` by their neighbours among all positives and an equal number of sampled negatives.

    If the queries are positives of `rows`, `positive_ranks` gives their indexes among the positives.
    """
    positives = np.flatnonzero(rows.labels)
    balanced = np.append(positives, _sample_indexes(np.flatnonzero(~rows.labels), len(positives)))
    neighbours = _find_neighbours(rows.points[balanced], queries, _VOTING_NEIGHBOURS, positive_ranks)
    return np.asarray(rows.labels[balanced][neighbours].mean(axis=1) < 0.5)


def _make_smote_check(is_failure: Mask, warning: str) -> SmoteCheck:
    fraction = float(is_failure.mean())
    return SmoteCheck(fraction, f"{format_percent(fraction)} {warning}" if fraction > _SMOTE_WARNING_FRACTION else None)


def _balance_class_weights(rows: TrainingSet) -> TrainingSet:
    return rows._replace(weights=1 / np.where(rows.labels, rows.labels.sum(), (~rows.labels).sum()))


def _apply_sampler(sampler: Any, rows: TrainingSet) -> TrainingSet:
    points, labels = sampler.fit_resample(rows.points, rows.labels.astype(int))
    return TrainingSet(points, labels == 1)


def _apply_smote(sampler: Any, rows: TrainingSet) -> TrainingSet:
    """Return `rows` followed by synthetic positives, or raise `NoSeedsError` if `sampler` generates none."""
    sampler.set_params(k_neighbors=_make_neighbour_search(_SMOTE_K_NEIGHBOURS), random_state=RANDOM_SEED)
    try:
        resampled = _apply_sampler(sampler, rows)
    except ValueError as error:
        if "considered as noise" not in str(error):
            raise
        raise NoSeedsError from None
    synthetic = resampled.points[len(rows.points) :]
    if not len(synthetic):
        raise NoSeedsError
    # Indicator columns take the value of the nearer parent. A tree could identify synthetic rows by fractional values.
    is_indicator = np.isin(rows.points, (0, 1)).all(axis=0)
    synthetic[:, is_indicator] = synthetic[:, is_indicator] > 0.5
    return resampled


class _SampledSVM(SVC):  # type: ignore[misc]
    """Finds support vectors in a sample of at most `_MAX_SAMPLE_ROWS` rows of each class."""

    def fit(self, points: Floats, labels: Indexes) -> Self:
        sample = np.concatenate([_sample_indexes(np.flatnonzero(labels == label)) for label in (0, 1)])
        self.support_ = sample[SVC().fit(points[sample], labels[sample]).support_]
        return self


def _remove_tomek_links(rows: TrainingSet) -> TrainingSet:
    """Remove each negative that is the mutual nearest neighbour of a positive.

    The result equals imbalanced-learn's `TomekLinks`, but only the positives and their neighbours are queried.
    """
    positives = np.flatnonzero(rows.labels)
    neighbours = _find_neighbours(rows.points, rows.points[positives], 1, positives)[:, 0]
    is_mutual = _find_neighbours(rows.points, rows.points[neighbours], 1, neighbours)[:, 0] == positives
    mask = np.ones(len(rows.labels), bool)
    mask[neighbours[is_mutual & ~rows.labels[neighbours]]] = False
    return TrainingSet(rows.points[mask], rows.labels[mask], None if rows.weights is None else rows.weights[mask])


REMEDIES: dict[str, Callable[[TrainingSet], TrainingSet]] = {
    MOVED_THRESHOLD: lambda rows: rows,
    "class_weights": _balance_class_weights,
    "under_sampling": lambda rows: _apply_sampler(RandomUnderSampler(random_state=RANDOM_SEED), rows),
    "over_sampling": lambda rows: _apply_sampler(RandomOverSampler(random_state=RANDOM_SEED), rows),
    "smote": lambda rows: _apply_smote(SMOTE(), rows),
    "borderline_smote": lambda rows: _apply_smote(
        BorderlineSMOTE(m_neighbors=_make_neighbour_search(_SMOTE_M_NEIGHBOURS)), rows
    ),
    "svm_smote": lambda rows: _apply_smote(
        SVMSMOTE(m_neighbors=_make_neighbour_search(_SMOTE_M_NEIGHBOURS), svm_estimator=_SampledSVM()), rows
    ),
    "tomek_links": _remove_tomek_links,
}
