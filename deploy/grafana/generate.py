"""Writes the dashboards: `python -m deploy.grafana.generate`."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana.daemon import build_daemon_dashboard
from deploy.grafana.fleet import build_fleet_dashboard
from deploy.grafana.model import build_model_dashboard

OUTPUT_DIRECTORY = Path(__file__).parent / "dashboards"


def render_dashboards() -> dict[str, str]:
    """Return the JSON text of each dashboard by file name."""
    files = {}
    builders = {"fleet": build_fleet_dashboard(), "model": build_model_dashboard(), "daemon": build_daemon_dashboard()}
    for name, builder in builders.items():
        dashboard = builder.build()
        for panel_id, panel in enumerate(dashboard.panels or (), 1):
            panel.id_val = panel_id
        # The SDK fills in keys that Grafana's schema does not have.
        for variable in dashboard.templating.list_val or ():
            variable.auto = variable.auto_min = variable.auto_count = None
        for control in [*(dashboard.links or ()), *(dashboard.annotations.list_val or ())]:
            control.placement = None  # the SDK's default hides them in a menu
        files[f"{name}.json"] = json.dumps(dashboard, cls=JSONEncoder, indent=1, sort_keys=True) + "\n"
    return files


if __name__ == "__main__":
    for name, text in render_dashboards().items():
        (OUTPUT_DIRECTORY / name).write_text(text)
