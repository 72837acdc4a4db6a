import subprocess
from datetime import UTC, datetime

import psycopg

from tests.demo.test_command import COMMAND, build_demo_snapshot
from tests.support.servers import wait_until


def test_a_feed_to_postgresql_resumes_after_sigkill(postgres):
    url = postgres.create_database()

    def count_rows():
        with psycopg.connect(url) as connection:
            return connection.execute("SELECT count(*) FROM demo_predictions").fetchone()[0]

    for _ in range(2):
        with subprocess.Popen([*COMMAND, "--feed", url]) as feed:
            try:
                initial_count = wait_until(count_rows, timeout_seconds=180)
                wait_until(lambda initial_count=initial_count: count_rows() > initial_count)
            finally:
                feed.kill()
    assert build_demo_snapshot(url, datetime.now(UTC)).firing_alerts[0].key.name == "RecallCollapse"
