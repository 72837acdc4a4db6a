# Rules for teams that route alerts through Prometheus. The daemon decides what fires; these only forward it,
# and monitor the daemon itself. See docs/notifications.md.
groups:
  - name: recall-monitor-alerts
    rules:
      # An absent series would resolve its alert. So this series is retained until a daemon that has evaluated
      # the model no longer reports the alert, or the model is absent: from the same daemon, or for an hour
      # from a job that still has a daemon (a new pod has a new instance).
      - record: recall_monitor:alert_firing:held
        expr: |
          recall_monitor_alert_firing == 1
          or (
            recall_monitor:alert_firing:held
            unless on (model) recall_monitor_last_success_timestamp_seconds
            unless (
              recall_monitor:alert_firing:held
              and on (job, instance) recall_monitor_figures_fresh
              unless on (model) recall_monitor_figures_fresh
            )
            unless (
              recall_monitor:alert_firing:held
              and on (job) recall_monitor_figures_fresh
              unless on (model) last_over_time(recall_monitor_figures_fresh[1h])
            )
          )
      # The text changes while an alert fires, so it is looked up for annotations and never joined into labels.
      - record: recall_monitor:alert_info:held
        expr: |
          recall_monitor_alert_info
          or on (model, alert, class, slice, slice_value) (
            recall_monitor:alert_info:held
            and on (model, alert, class, slice, slice_value) recall_monitor:alert_firing:held
          )

      # A rule cannot take its name from a label, so each alert has one. Without the labels that distinguish
      # replicas, two daemons raise one alert.
      - alert: RecallCollapse
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="RecallCollapse"})
        labels: &labels
          alert: ""  # an empty label is dropped
        annotations: &annotations
          summary: >-
            {{ with printf "recall_monitor:alert_info:held{model=%q,alert=%q,class=%q,slice=%q,slice_value=%q}"
            $labels.model $labels.alert $labels.class $labels.slice $labels.slice_value | query
            }}{{ . | first | label "summary" }}{{ end }}
          description: >-
            {{ with printf "recall_monitor:alert_info:held{model=%q,alert=%q,class=%q,slice=%q,slice_value=%q}"
            $labels.model $labels.alert $labels.class $labels.slice $labels.slice_value | query
            }}{{ . | first | label "summary" }} {{ . | first | label "action" }}{{ end }}
          cause: >-
            {{ with printf "recall_monitor:alert_info:held{model=%q,alert=%q,class=%q,slice=%q,slice_value=%q}"
            $labels.model $labels.alert $labels.class $labels.slice $labels.slice_value | query
            }}{{ . | first | label "cause" }}{{ end }}
          action: >-
            {{ with printf "recall_monitor:alert_info:held{model=%q,alert=%q,class=%q,slice=%q,slice_value=%q}"
            $labels.model $labels.alert $labels.class $labels.slice $labels.slice_value | query
            }}{{ . | first | label "action" }}{{ end }}
          status_url: >-
            {{ with query "recall_monitor_server_info or last_over_time(recall_monitor_server_info[1d])"
            }}{{ . | first | label "url" }}/?model={{ $labels.model | urlquery }}{{ end }}
          runbook_url: >-
            {{ with query "recall_monitor_server_info or last_over_time(recall_monitor_server_info[1d])"
            }}{{ . | first | label "url" }}/runbook#{{ $labels.alert | toLower }}{{ end }}
      - alert: RecallBelowFloor
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="RecallBelowFloor"})
        labels: *labels
        annotations: *annotations
      - alert: ScoresBroken
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="ScoresBroken"})
        labels: *labels
        annotations: *annotations
      - alert: RecallLow
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="RecallLow"})
        labels: *labels
        annotations: *annotations
      - alert: CatchRateDrop
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="CatchRateDrop"})
        labels: *labels
        annotations: *annotations
      - alert: FlagRateShift
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="FlagRateShift"})
        labels: *labels
        annotations: *annotations
      - alert: PriorShift
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="PriorShift"})
        labels: *labels
        annotations: *annotations
      - alert: CalibrationDrift
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="CalibrationDrift"})
        labels: *labels
        annotations: *annotations
      - alert: ThresholdCostly
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="ThresholdCostly"})
        labels: *labels
        annotations: *annotations
      - alert: CapacityExceeded
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="CapacityExceeded"})
        labels: *labels
        annotations: *annotations
      - alert: ModelUnfit
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="ModelUnfit"})
        labels: *labels
        annotations: *annotations
      - alert: PredictionsStalled
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="PredictionsStalled"})
        labels: *labels
        annotations: *annotations
      - alert: LabelsStalled
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="LabelsStalled"})
        labels: *labels
        annotations: *annotations
      - alert: SourceFailing
        expr: max without (job, instance, pod, container, endpoint) (recall_monitor:alert_firing:held{alert="SourceFailing"})
        labels: *labels
        annotations: *annotations

  - name: recall-monitor-daemon
    rules:
      - alert: RecallMonitorDown
        expr: |
          up{job=~".*recall-monitor.*"} == 0
          or (absent(recall_monitor_state_store_up) unless on () up{job=~".*recall-monitor.*"} == 0)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: recall-monitor cannot be scraped, so a collapse would go unnoticed.
          description: Check that the daemon is running, and read its last log lines.
      - alert: RecallMonitorStale
        expr: recall_monitor_figures_fresh == 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} has had no fresh figures for 30 minutes, so a collapse would go unnoticed."
          description: The status page gives the error. Run `recall-monitor validate` to check the source.
      - alert: RecallMonitorDeliveryFailing
        expr: recall_monitor_receiver_failing == 1 or recall_monitor_outbox_oldest_age_seconds > 300
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Alerts are not reaching {{ $labels.receiver }}.
          description: The daemon's log says why, and it keeps trying. Check the fix with `recall-monitor test-alert`.
      - alert: RecallMonitorStateStoreFailing
        expr: recall_monitor_state_store_up == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: recall-monitor cannot write to its state store.
          description: Alerts still go out. Free the disk, the lock or the database before you restart the daemon.
      - alert: RecallMonitorReloadFailed
        expr: recall_monitor_config_last_reload_successful == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: recall-monitor refused its new config, and still runs the old one.
          description: The daemon's log names the key. It may not start again until that is mended.
