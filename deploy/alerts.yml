# Prometheus alert rules for daemons that embed rdmamsgr. Add this file to rule_files.
groups:
  - name: rdmamsgr
    rules:
      - alert: RDMAFellBackToTCP
        expr: increase(rdmamsgr_transport_fallbacks_total[15m]) > 0 and ignoring (transport) rdmamsgr_connections{transport="tcp"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses TCP where RDMA was possible"
          action: The debug page gives each connection's reason. Run "rdma-echo doctor PEER" on the host.

      - alert: RDMAPortDown
        # Ports that were never cabled stay quiet.
        expr: rdmamsgr_device_port_up == 0 and max_over_time(rdmamsgr_device_port_up[1d]) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} port {{ $labels.port }} of {{ $labels.instance }} is down"
          action: Check the cable and the switch port, and on InfiniBand the subnet manager.

      - alert: RDMADeviceFailed
        expr: increase(rdmamsgr_device_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "An RDMA device of {{ $labels.instance }} failed or was removed"
          action: Read the kernel log. Under the transport auto, sessions carry on over TCP.

      - alert: RDMARetriesExhausted
        expr: increase(rdmamsgr_completion_errors_total{cause="tx_retry_exceeded"}[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing RDMA connections to packet loss"
          action: Compare the port's error and congestion counters. On RoCE, check PFC, ECN and traffic_class.

      - alert: RDMAPortErrors
        expr: rate(rdmamsgr_device_errors_total[5m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} counts {{ $labels.counter }} steadily"
          action: Symbol and link errors point to a cable; retries and sequence errors point to drops in the fabric.

      - alert: RDMAMemoryBudgetFull
        expr: rdmamsgr_memory_used_bytes / rdmamsgr_memory_budget_bytes > 0.9 and rate(rdmamsgr_pool_waits_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} waits for its memory budget"
          action: Raise memory_budget and memlock. If pool_buffers only grows, find the leak with debug_buffers.

      - alert: RDMAMessagesDropped
        expr: increase(rdmamsgr_msgr_dropped_messages_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gave up messages when a session ended"
          action: A peer restarted, or was away for longer than session_timeout. The log names it.

      - alert: RDMAProtocolErrors
        expr: increase(rdmamsgr_msgr_protocol_errors_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} received a bad checksum or frame"
          action: The log names the peer. Suspect its memory or NIC if it is one of yours.

      - alert: RDMAHandlerPanics
        expr: increase(rdmamsgr_msgr_handler_failures_total{kind="panic"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A handler of {{ $labels.instance }} panicked"
          action: The log has the panic.
