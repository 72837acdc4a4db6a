# promtool test rules deploy/prometheus/rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: an alert keeps firing through a two-hour daemon outage, and resolves when the daemon stops reporting it
    interval: 1m
    input_series:
      - series: &firing recall_monitor_alert_firing{job="recall-monitor",instance="a",model="card fraud",alert="RecallCollapse",severity="critical",class="positive",team="risk"}
        values: 1x4 stale _x120 1x3 stale
      - series: recall_monitor_alert_info{job="recall-monitor",instance="a",model="card fraud",alert="RecallCollapse",severity="critical",class="positive",cause="unclear",summary="Old.",action="Wait."}
        values: 1x1 stale
      - series: &info recall_monitor_alert_info{job="recall-monitor",instance="a",model="card fraud",alert="RecallCollapse",severity="critical",class="positive",cause="scores_shifted",summary="Recall fell.",action="Move it."}
        values: _x2 1x2 stale _x120 1x3 stale
      - series: &success recall_monitor_last_success_timestamp_seconds{job="recall-monitor",instance="a",model="card fraud"}
        values: 1x4 stale _x120 1x10
      - series: &fresh recall_monitor_figures_fresh{job="recall-monitor",instance="a",model="card fraud"}
        values: 1x4 stale _x120 1x10
      - series: &server recall_monitor_server_info{job="recall-monitor",instance="a",url="https://monitor.example.com"}
        values: 1x4 stale _x120 1x10
    alert_rule_test:
      - eval_time: 3m
        alertname: RecallCollapse
        exp_alerts: &collapse
          - exp_labels: {model: card fraud, severity: critical, class: positive, team: risk}
            exp_annotations:
              summary: Recall fell.
              description: Recall fell. Move it.
              cause: scores_shifted
              action: Move it.
              status_url: https://monitor.example.com/?model=card+fraud
              runbook_url: https://monitor.example.com/runbook#recallcollapse
      - {eval_time: 6m, alertname: RecallCollapse, exp_alerts: *collapse}
      - {eval_time: 125m, alertname: RecallCollapse, exp_alerts: *collapse}
      - {eval_time: 129m, alertname: RecallCollapse, exp_alerts: *collapse}
      - {eval_time: 131m, alertname: RecallCollapse, exp_alerts: []}

  - name: a resolved alert does not fire again when the daemon goes down
    interval: 1m
    input_series:
      - {series: *firing, values: 1x2 stale}
      - {series: *success, values: 1x4 stale}
      - {series: *fresh, values: 1x4 stale}
    alert_rule_test:
      - {eval_time: 6m, alertname: RecallCollapse, exp_alerts: []}

  - name: two daemons raise one alert, and a new pod with an empty store resolves it only once it has evaluated
    interval: 1m
    input_series:
      - {series: *firing, values: 1x4 stale}
      - {series: *info, values: 1x4 stale}
      - {series: *server, values: 1x4 stale}
      - series: recall_monitor_alert_firing{job="recall-monitor",instance="b",pod="b",model="card fraud",alert="RecallCollapse",severity="critical",class="positive",team="risk"}
        values: 1x4 stale
      - series: recall_monitor_figures_fresh{job="recall-monitor",instance="c",model="card fraud"}
        values: _x7 0x90
      - series: recall_monitor_last_success_timestamp_seconds{job="recall-monitor",instance="c",model="card fraud"}
        values: _x90 1x5
    alert_rule_test:
      - {eval_time: 3m, alertname: RecallCollapse, exp_alerts: *collapse}
      - {eval_time: 89m, alertname: RecallCollapse, exp_alerts: *collapse}
      - {eval_time: 91m, alertname: RecallCollapse, exp_alerts: []}

  - name: a removed model's alert resolves immediately
    interval: 1m
    input_series:
      - {series: *firing, values: 1x4 stale}
      - {series: *fresh, values: 1x4 stale}
      - series: recall_monitor_figures_fresh{job="recall-monitor",instance="a",model="other"}
        values: 1x10
    alert_rule_test:
      - {eval_time: 6m, alertname: RecallCollapse, exp_alerts: []}

  - name: a removed model's alert resolves after an hour if the pod was replaced too
    interval: 1m
    input_series:
      - {series: *firing, values: 1x4 stale}
      - {series: *info, values: 1x4 stale}
      - {series: *server, values: 1x4 stale}
      - {series: *fresh, values: 1x4 stale}
      - series: recall_monitor_figures_fresh{job="recall-monitor",instance="b",model="other"}
        values: 1x70
    alert_rule_test:
      - {eval_time: 60m, alertname: RecallCollapse, exp_alerts: *collapse}
      - {eval_time: 66m, alertname: RecallCollapse, exp_alerts: []}

  - name: a slice value is not interpreted as PromQL or as a template
    interval: 1m
    input_series:
      - series: recall_monitor_alert_firing{model="m",alert="ScoresBroken",severity="critical",slice="region",slice_value="a\"}\\\n"}
        values: 1x2
      - series: recall_monitor_alert_info{model="m",alert="ScoresBroken",severity="critical",slice="region",slice_value="a\"}\\\n",summary="{{ 1 }}",action="Look."}
        values: 1x2
    alert_rule_test:
      - eval_time: 1m
        alertname: ScoresBroken
        exp_alerts:
          - exp_labels: {model: m, severity: critical, slice: region, slice_value: "a\"}\\\n"}
            exp_annotations:
              {summary: "{{ 1 }}", description: "{{ 1 }} Look.", action: Look., cause: "", status_url: "", runbook_url: ""}

  - name: RecallMonitorDown ignores a short restart, and fires for a long outage or a removed target
    interval: 1m
    input_series:
      - series: up{job="recall-monitor",instance="a"}
        values: 1 0x2 1x5 0x9 stale
      - series: recall_monitor_state_store_up{job="recall-monitor",instance="a"}
        values: 1 stale _x2 1x5 stale
    alert_rule_test:
      - {eval_time: 3m, alertname: RecallMonitorDown, exp_alerts: []}
      - {eval_time: 9m, alertname: RecallMonitorDown, exp_alerts: []}
      - eval_time: 16m
        alertname: RecallMonitorDown
        exp_alerts:
          - exp_labels: {job: recall-monitor, instance: a, severity: critical}
            exp_annotations: &down
              summary: recall-monitor cannot be scraped, so a collapse would go unnoticed.
              description: Check that the daemon is running, and read its last log lines.
      - eval_time: 26m
        alertname: RecallMonitorDown
        exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: *down}]

  - name: the alerts on the daemon's own health fire
    interval: 1m
    input_series:
      - {series: 'recall_monitor_figures_fresh{model="stuck"}', values: 0x40}
      - {series: 'recall_monitor_figures_fresh{model="mended"}', values: 0x20 1x20}
      - {series: 'recall_monitor_receiver_failing{receiver="slack"}', values: 1x40}
      - {series: 'recall_monitor_outbox_oldest_age_seconds{receiver="slack"}', values: 0+60x40}
      - {series: 'recall_monitor_receiver_failing{receiver="mail"}', values: 0x32 1 0x10}
      - {series: recall_monitor_state_store_up, values: 0x40}
      - {series: recall_monitor_config_last_reload_successful, values: 0x40}
    alert_rule_test:
      - eval_time: 35m
        alertname: RecallMonitorStale
        exp_alerts:
          - exp_labels: {model: stuck, severity: warning}
            exp_annotations:
              summary: stuck has had no fresh figures for 30 minutes, so a collapse would go unnoticed.
              description: The status page gives the error. Run `recall-monitor validate` to check the source.
      - eval_time: 35m
        alertname: RecallMonitorDeliveryFailing
        exp_alerts:
          - exp_labels: {receiver: slack, severity: critical}
            exp_annotations:
              summary: Alerts are not reaching slack.
              description: The daemon's log says why, and it keeps trying. Check the fix with `recall-monitor test-alert`.
      - eval_time: 11m
        alertname: RecallMonitorStateStoreFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: recall-monitor cannot write to its state store.
              description: Alerts still go out. Free the disk, the lock or the database before you restart the daemon.
      - eval_time: 11m
        alertname: RecallMonitorReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: recall-monitor refused its new config, and still runs the old one.
              description: The daemon's log names the key. It may not start again until that is mended.
