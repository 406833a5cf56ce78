# promtool test rules deploy/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: each alert fires on a sick daemon, and none on a healthy one
    interval: 1m
    input_series:
      - {series: 'rdmamsgr_transport_fallbacks_total{instance="sick"}', values: 0+1x30}
      - {series: 'rdmamsgr_connections{instance="sick",transport="tcp"}', values: 1x30}
      - {series: 'rdmamsgr_device_port_up{instance="sick",device="a",port="1"}', values: 1x5 0x25}
      - {series: 'rdmamsgr_device_failures_total{instance="sick"}', values: 0x20 1x10}
      - {series: 'rdmamsgr_completion_errors_total{instance="sick",cause="tx_retry_exceeded"}', values: 0+1x30}
      - {series: 'rdmamsgr_device_errors_total{instance="sick",counter="symbol_error"}', values: 0+6000x30}
      - {series: 'rdmamsgr_memory_used_bytes{instance="sick"}', values: 99x30}
      - {series: 'rdmamsgr_memory_budget_bytes{instance="sick"}', values: 100x30}
      - {series: 'rdmamsgr_pool_waits_total{instance="sick"}', values: 0+1x30}
      - {series: 'rdmamsgr_msgr_dropped_messages_total{instance="sick"}', values: 0+1x30}
      - {series: 'rdmamsgr_msgr_protocol_errors_total{instance="sick"}', values: 0+1x30}
      - {series: 'rdmamsgr_msgr_handler_failures_total{instance="sick",kind="panic"}', values: 0+1x30}
      # Healthy: a fallback that has healed, a port without a cable, and a full budget that nobody waits for.
      - {series: 'rdmamsgr_transport_fallbacks_total{instance="well"}', values: 0x20 1x10}
      - {series: 'rdmamsgr_connections{instance="well",transport="tcp"}', values: 0x30}
      - {series: 'rdmamsgr_device_port_up{instance="well",device="a",port="2"}', values: 0x30}
      - {series: 'rdmamsgr_completion_errors_total{instance="well",cause="tx_flushed"}', values: 0+100x30}
      - {series: 'rdmamsgr_memory_used_bytes{instance="well"}', values: 99x30}
      - {series: 'rdmamsgr_memory_budget_bytes{instance="well"}', values: 100x30}
      - {series: 'rdmamsgr_pool_waits_total{instance="well"}', values: 0x30}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{instance="sick"}', value: 9}]
