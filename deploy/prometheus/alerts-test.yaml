# promtool test rules alerts-test.yaml
rule_files: [alerts.yaml]
tests:
  - name: two brokers page once for an incident, and again for the next
    interval: 1m
    input_series:
      - {series: 'ftbus_incident{instance="b1",node="n1",event="7"}', values: _ _ 1 1}
      - {series: 'ftbus_incident{instance="b2",node="n1",event="7"}', values: _ _ 1 1}
      - {series: 'ftbus_incident{instance="b1",node="n1",event="9"}', values: _ _ _ 1}
    alert_rule_test:
      - {alertname: FtbusOperatorNeeded, eval_time: 1m, exp_alerts: []}
      - alertname: FtbusOperatorNeeded
        eval_time: 2m
        exp_alerts:
          - &first
            exp_labels: {severity: critical, node: n1, event: "7"}
            exp_annotations: {summary: "Automation cannot mend an incident. Run `ftbus explain --event 7`."}
      - alertname: FtbusOperatorNeeded
        eval_time: 3m
        exp_alerts:
          - *first
          - exp_labels: {severity: critical, node: n1, event: "9"}
            exp_annotations: {summary: "Automation cannot mend an incident. Run `ftbus explain --event 9`."}
  - name: a node in maintenance may be switched off
    interval: 1m
    input_series:
      - {series: 'up{job="ftbus",node="n1"}', values: 0x10}
      - {series: 'up{job="ftbus",node="n2"}', values: 0x10}
      - {series: 'ftbus_node_in_maintenance{node="n1"}', values: 1x10}
    alert_rule_test:
      - alertname: FtbusDaemonDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, job: ftbus, node: n2}
            exp_annotations: {summary: "A daemon does not answer."}
  - name: an operator's pause is not the breaker
    interval: 1m
    input_series:
      - {series: 'ftbus_automation_paused{by="operator"}', values: 1 1 1}
      - {series: 'ftbus_automation_paused{by="breaker"}', values: 0 0 1}
    alert_rule_test:
      - {alertname: FtbusBreakerTripped, eval_time: 1m, exp_alerts: []}
      - alertname: FtbusBreakerTripped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Too many nodes have faults, so nothing is being reset."}
  - name: a pause may last for a maintenance
    interval: 1m
    input_series:
      - {series: 'ftbus_automation_paused{by="operator"}', values: 1x300}
    alert_rule_test:
      - {alertname: FtbusLeftPaused, eval_time: 3h, exp_alerts: []}
      - alertname: FtbusLeftPaused
        eval_time: 4h1m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Automation is still paused. See `ftbus automation resume`."}
  - name: a tenth of the nodes may be held
    interval: 1m
    input_series:
      - {series: 'ftbus_nodes', values: 100x90}
      - {series: 'ftbus_held_nodes', values: 10x40 11x50}
    alert_rule_test:
      - {alertname: FtbusManyNodesHeld, eval_time: 40m, exp_alerts: []}
      - alertname: FtbusManyNodesHeld
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Over a tenth of the nodes are held."}
  - name: an agent may restart
    interval: 1m
    input_series:
      - {series: 'ftbus_node_lost{node="n1"}', values: 1 1 stale 1x10}
    alert_rule_test:
      - {alertname: FtbusAgentsLost, eval_time: 6m, exp_alerts: []}
      - alertname: FtbusAgentsLost
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, node: n1}
            exp_annotations: {summary: "The agent of n1 is silent, so its faults go unseen."}
  - name: a standby may take over
    interval: 1m
    input_series:
      - {series: 'ftbus_lease_held{lease="scheduler"}', values: 0 1 0x10}
      - {series: 'ftbus_lease_held{lease="reset-controller"}', values: 1x12}
    alert_rule_test:
      - {alertname: FtbusNoLeader, eval_time: 5m, exp_alerts: []}
      - alertname: FtbusNoLeader
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, lease: scheduler}
            exp_annotations: {summary: "No scheduler is running."}
  - name: a subscriber may be behind after a burst
    interval: 1m
    input_series:
      - {series: 'ftbus_subscriber_lag_events{subscriber="pager"}', values: 20000x5 0x5 20000x20}
    alert_rule_test:
      - {alertname: FtbusSubscriberBehind, eval_time: 20m, exp_alerts: []}
      - alertname: FtbusSubscriberBehind
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning, subscriber: pager}
            exp_annotations: {summary: "A durable subscriber is far behind."}
  - name: quick aborts are fine, and slow ones are not
    interval: 1m
    input_series:
      - {series: 'ftbus_fault_to_abort_seconds_bucket{le="30.0"}', values: 0 8x20}
      - {series: 'ftbus_fault_to_abort_seconds_bucket{le="60.0"}', values: 0 8x9 16x10}
      - {series: 'ftbus_fault_to_abort_seconds_bucket{le="+Inf"}', values: 0 8x9 16x10}
    alert_rule_test:
      - {alertname: FtbusSlowAborts, eval_time: 9m, exp_alerts: []}
      - alertname: FtbusSlowAborts
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Ranks take over 30 s to abort after a fault."}
  - name: a standby's count is not added to the leader's
    interval: 1m
    input_series:
      - {series: 'ftbus_resets_total{instance="c1",result="failed"}', values: 0x60 2x9 3x9}
      - {series: 'ftbus_resets_total{instance="c2",result="failed"}', values: 0x60 2x9 3x9}
    alert_rule_test:
      - {alertname: FtbusResetsFailing, eval_time: 65m, exp_alerts: []}
      - alertname: FtbusResetsFailing
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Three or more resets have failed within an hour."}
  - name: one broker is enough
    interval: 1m
    input_series:
      - {series: 'ftbus_events_total{instance="b1"}', values: 7 stale}
      - {series: 'ftbus_events_total{instance="b2"}', values: 7x5 stale}
    alert_rule_test:
      - {alertname: FtbusNoBroker, eval_time: 5m, exp_alerts: []}
      - alertname: FtbusNoBroker
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No broker is serving. Jobs run on, but no fault is acted on."}
  - name: a full disk pages at once
    interval: 1m
    input_series:
      - {series: 'ftbus_store_full{instance="b1"}', values: 0 0 1}
    alert_rule_test:
      - {alertname: FtbusStoreFull, eval_time: 1m, exp_alerts: []}
      - alertname: FtbusStoreFull
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: b1}
            exp_annotations: {summary: "The broker's disk is full, and it refuses events."}
  - name: a daemon may restart, and other jobs are not ours
    interval: 1m
    input_series:
      - {series: 'up{job="ftbus"}', values: 0 1 0x10}
      - {series: 'up{job="other"}', values: 0x12}
    alert_rule_test:
      - {alertname: FtbusDaemonDown, eval_time: 6m, exp_alerts: []}
      - alertname: FtbusDaemonDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, job: ftbus}
            exp_annotations: {summary: "A daemon does not answer."}
  - name: agents are not blamed while there is no broker
    interval: 1m
    input_series:
      - {series: 'ftbus_ready{instance="n1"}', values: 0x30}
      - {series: 'ftbus_events_total', values: _x10 7x20}
    alert_rule_test:
      - {alertname: FtbusDaemonNotReady, eval_time: 9m, exp_alerts: []}
      - alertname: FtbusDaemonNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: "A daemon cannot do its work. Its /readyz says why."}
  - name: a spool may fill while there is no broker
    interval: 1m
    input_series:
      - {series: 'ftbus_agent_spool_events{instance="n1"}', values: 500x30}
      - {series: 'ftbus_events_total', values: _x15 7x15}
    alert_rule_test:
      - {alertname: FtbusSpoolStuck, eval_time: 14m, exp_alerts: []}
      - alertname: FtbusSpoolStuck
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: "An agent's events are not reaching the broker."}
  - name: pages may wait for a digest, but not for a dead destination
    interval: 1m
    input_series:
      - {series: 'ftbus_notify_waiting{destination="slack-1"}', values: 3x30}
      - {series: 'ftbus_notify_notices_total{destination="slack-1",result="delivered"}', values: 0+9x15 135x15}
    alert_rule_test:
      - {alertname: FtbusPagesUndelivered, eval_time: 15m, exp_alerts: []}
      - alertname: FtbusPagesUndelivered
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: critical, destination: slack-1}
            exp_annotations: {summary: "Pages are not reaching slack-1."}
