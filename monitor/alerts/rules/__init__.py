"""The alert rules. `monitor.alerts.definitions` lists them in evaluation order."""
