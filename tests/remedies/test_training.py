import numpy as np
import pytest
from imblearn.under_sampling import TomekLinks

from monitor.remedies.training import REMEDIES, TrainingSet, check_smote
from tests.support.training_examples import simulate_example_rows


def make_training_set(*arguments, **settings):
    rows = simulate_example_rows(*arguments, **settings)
    return TrainingSet(rows.filter(like="x").to_numpy(copy=True), rows["label"].to_numpy() == 1)


def get_smote_warnings(rows):
    return {name for name, check in check_smote(rows, REMEDIES["smote"](rows)).items() if check.warning}


@pytest.mark.parametrize("seed", range(3))
def test_tomek_links_match_imbalanced_learn(seed):
    rows = make_training_set(800, 0.2, separation=1, features=4, seed=seed)
    expected, _ = TomekLinks().fit_resample(rows.points, rows.labels)
    assert len(expected) < len(rows.points)
    np.testing.assert_array_equal(REMEDIES["tomek_links"](rows).points, expected)


@pytest.mark.parametrize("name", ["smote", "borderline_smote", "svm_smote"])
def test_synthetic_points_have_valid_one_hot_columns(name):
    rows = make_training_set(600, 0.1, separation=2)
    rows = rows._replace(points=np.hstack([rows.points, np.eye(6)[np.arange(600) % 6]]))
    result = REMEDIES[name](rows)
    assert result.prior == 0.5
    assert (np.sort(result.points[:, 2:]) == [0, 0, 0, 0, 0, 1]).all()


@pytest.mark.parametrize(("prior", "separation", "features"), [(0.01, 3.5, 2), (0.01, 4, 20), (0.1, 3, 5)])
def test_clean_data_gets_no_warning(prior, separation, features):
    assert get_smote_warnings(make_training_set(10_000, prior, separation, features)) == set()


@pytest.mark.parametrize("features", [2, 10])
def test_mislabelled_positives_fail_both_smote_checks(features):
    rows = make_training_set(10_000, 0.01, 5, features)
    rows.labels[:50] = True
    assert get_smote_warnings(rows) == {"noisy_seeds", "new_among_negatives"}


def test_small_clusters_put_synthetic_points_among_negatives():
    random = np.random.default_rng(0)
    clusters = np.repeat(random.uniform(size=(25, 2)), 3, axis=0) + random.normal(0, 0.002, (75, 2))
    rows = TrainingSet(np.vstack([clusters, random.uniform(size=(5000, 2))]), np.arange(5075) < 75)
    assert get_smote_warnings(rows) == {"new_among_negatives"}
