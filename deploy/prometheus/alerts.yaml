# Scrape every daemon under the job name `ftbus`. Each broker of a cluster reports the whole fleet,
# so those rules drop `instance`, and alert once.
groups:
  - name: ftbus-fleet
    rules:
      - alert: FtbusOperatorNeeded
        expr: max without (instance) (ftbus_incident) == 1
        labels: {severity: critical}
        annotations:
          summary: "Automation cannot mend an incident. Run `ftbus explain --event {{ $labels.event }}`."
      - alert: FtbusBreakerTripped
        expr: max without (instance, by) (ftbus_automation_paused{by="breaker"}) == 1
        labels: {severity: critical}
        annotations: {summary: "Too many nodes have faults, so nothing is being reset."}
      - alert: FtbusLeftPaused
        expr: max without (instance, by) (ftbus_automation_paused{by="operator"}) == 1
        for: 4h
        labels: {severity: warning}
        annotations: {summary: "Automation is still paused. See `ftbus automation resume`."}
      - alert: FtbusManyNodesHeld
        expr: max without (instance) (ftbus_held_nodes / ftbus_nodes) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Over a tenth of the nodes are held."}
      - alert: FtbusAgentsLost
        expr: max without (instance) (ftbus_node_lost) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The agent of {{ $labels.node }} is silent, so its faults go unseen."}
      - alert: FtbusNoLeader
        expr: max without (instance) (ftbus_lease_held) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No {{ $labels.lease }} is running."}
      - alert: FtbusSubscriberBehind
        expr: max without (instance) (ftbus_subscriber_lag_events) > 10000
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "A durable subscriber is far behind."}
      - alert: FtbusSlowAborts
        expr: >-
          histogram_quantile(0.9, sum without (instance) (rate(ftbus_fault_to_abort_seconds_bucket[1h]))) > 30
        labels: {severity: warning}
        annotations: {summary: "Ranks take over 30 s to abort after a fault."}
      - alert: FtbusResetsFailing
        expr: max without (instance, result) (increase(ftbus_resets_total{result="failed"}[1h])) > 2.5
        labels: {severity: warning}
        annotations: {summary: "Three or more resets have failed within an hour."}

  - name: ftbus-daemons
    rules:
      - alert: FtbusNoBroker
        # A broker reports the log only while it serves.
        expr: absent(ftbus_events_total)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No broker is serving. Jobs run on, but no fault is acted on."}
      - alert: FtbusStoreFull
        expr: ftbus_store_full == 1
        labels: {severity: critical}
        annotations: {summary: "The broker's disk is full, and it refuses events."}
      - alert: FtbusDaemonDown
        # An agent's target is spared in maintenance if it has the label `node`.
        expr: up{job="ftbus"} == 0 unless on (node) ftbus_node_in_maintenance
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A daemon does not answer."}
      - alert: FtbusDaemonNotReady
        # With no broker, every agent would alert too.
        expr: ftbus_ready == 0 and on () count(ftbus_events_total)
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A daemon cannot do its work. Its /readyz says why."}
      - alert: FtbusPagesUndelivered
        expr: ftbus_notify_waiting > 0 and ignoring (result) increase(ftbus_notify_notices_total{result="delivered"}[5m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Pages are not reaching {{ $labels.destination }}."}
      - alert: FtbusSpoolStuck
        expr: ftbus_agent_spool_events > 100 and on () count(ftbus_events_total)
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "An agent's events are not reaching the broker."}
