apiVersion: v2
name: recall-monitor
description: Pages you when a live classifier stops catching its rare class, and says why.
type: application
version: 0.2.0
appVersion: 0.2.0
