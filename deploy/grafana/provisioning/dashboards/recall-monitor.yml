apiVersion: 1
providers:
  - name: recall-monitor
    folder: Recall monitor
    type: file
    options:
      path: /etc/grafana/dashboards/recall-monitor
