"""Training rows with known ground truth, for `remedies`."""

import numpy as np
import pandas as pd
import yaml

from monitor.remedies.examples import read_examples
from tests.support.rows import make_model

START = 1767225600  # 1 Jan 2026
COSTS = {"false_negative": 100, "false_positive": 5}


def simulate_example_rows(size=3000, prior=0.05, separation=3.0, features=2, days=50, seed=0):
    """Return rows with standard normal features. For positives, `separation` is added to the first feature."""
    random = np.random.default_rng(seed)
    label = random.random(size) < prior
    rows = pd.DataFrame(random.normal(size=(size, features))).add_prefix("x")
    times = START + np.arange(size) * days * 86400 // size
    return rows.assign(x0=rows["x0"] + separation * label, seen_at=times, label=label.astype(int))


def make_training_model(rows, **settings):
    return make_model(training=_make_training_config(rows), **settings)


def read_stored_examples(store, rows, types=None, source=None, max_rows=100_000, **settings):
    store.create_table("examples", rows, types)
    with store.open_database(**source or {}) as database:
        return read_examples(database, make_training_model(rows, **settings), max_rows)


def write_config(path, url, rows, **settings):
    model = {
        "source": "db",
        "predictions": {"table": "predictions", "time": "scored_at", "score": "score"},
        "outcomes": {"label": "label", "maturity": 0},
        "training": _make_training_config(rows),
    }
    path.write_text(yaml.safe_dump({"sources": {"db": {"url": url}}, "models": {"fraud": model | settings}}))
    return str(path)


def _make_training_config(rows):
    features = [name for name in rows if name not in ("seen_at", "label")]
    return {"examples": {"table": "examples", "time": "seen_at", "label": "label", "features": features}}
