"""Each command as a whole process on SQLite, small and large: `python -m tests.benchmarks.commands [ROWS ...]`.

The rows span a year that ends today, with late labels and a collapse in it.
"""

import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import yaml

from monitor.demo.stream import Incident, Stream
from monitor.time_utils import get_system_time
from tests.benchmarks import speed_tables
from tests.benchmarks.speed import measure_command


def main(row_counts):
    for row_count in row_counts:
        stream = Stream(
            start=get_system_time() - timedelta(days=365),
            days=365,
            rows_per_day=row_count // 365,
            flagged_lag_hours=3,
            unflagged_lag_hours=72,
            incidents=(Incident(200, 230, separation=2),),
        )
        rows = stream.generate_rows().drop(columns="flagged").astype({"labelled_at": np.int64})
        rows["shop"] = np.random.default_rng(0).integers(1000, size=len(rows))
        with tempfile.TemporaryDirectory() as directory:
            print(f"{row_count:,} rows")
            for title, arguments in prepare_commands(Path(directory), rows).items():
                seconds, megabytes = measure_command(sys.executable, "-m", "monitor", *arguments)
                print(f"  {title}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)


def prepare_commands(directory, rows):
    def write_config(name, url, **settings):
        config_data = yaml.safe_load(speed_tables.write_config(directory, url, "plain").read_text())
        config_data["models"]["fraud"] |= {"history": "366d", **settings}
        (directory / name).write_text(yaml.safe_dump(config_data))
        return "-c", directory / name

    url, text_url, unindexed_url = (f"sqlite:///{directory}/{name}.db" for name in ("rows", "text", "bare"))
    tables = speed_tables.select_tables(rows, 0, get_system_time().timestamp())
    speed_tables.create_tables(url, tables)
    for table, column in zip(tables.values(), ("scored_at", "labelled_at"), strict=True):
        table[column] = np.datetime_as_string(table[column].to_numpy().astype("M8[s]"), timezone="UTC").astype(object)
    speed_tables.create_tables(text_url, tables)
    speed_tables.create_tables(unindexed_url, tables)
    speed_tables.execute_sql(unindexed_url, "DROP INDEX ix_scored_at", "DROP INDEX ix_labelled_at")
    default_config = write_config("year.yaml", url)
    return {
        "init": ["init", url],
        "validate": ["validate", *default_config],
        "report": ["report", *default_config],
        "report --format html": ["report", *default_config, "--format", "html"],
        "backtest": ["backtest", *default_config],
        "report, timestamps as text": ["report", *write_config("text.yaml", text_url)],
        "report, timestamps as text with no index": ["report", *write_config("bare.yaml", unindexed_url)],
        "report, 1,000 slice values": ["report", *write_config("sliced.yaml", url, slices=["shop"])],
    }


if __name__ == "__main__":
    main([int(row_count) for row_count in sys.argv[1:]] or [20_000, 1_000_000])
