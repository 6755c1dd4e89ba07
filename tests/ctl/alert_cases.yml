# For `promtool test rules`. Each alert fires for the instance "bad", and is quiet for the others.
rule_files: [../../packaging/monitoring/alerts.yml]
tests:
  - name: AgentgpuDown
    interval: 1m
    input_series:
      - {series: 'up{job="agentgpu", instance="bad"}', values: 0x5}
      - {series: 'up{job="agentgpu", instance="fine"}', values: 1 1 1 1 1 0}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuDown", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuStuck
    interval: 1m
    input_series:
      - {series: 'agentgpu_heartbeat_age_seconds{instance="bad"}', values: 6+60x5}
      - {series: 'agentgpu_heartbeat_age_seconds{instance="fine"}', values: 0.5x5}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuStuck", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuRestarting
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="agentgpu", instance="bad"}', values: 1 2 3 4 4 4}
      - {series: 'agentgpu_info{job="agentgpu", instance="bad"}', values: 1x5}
      - {series: 'process_start_time_seconds{job="agentgpu", instance="fine"}', values: 1 1 2 2 3 3}
      - {series: 'agentgpu_info{job="agentgpu", instance="fine"}', values: 1x5}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuRestarting", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuGpuFailed
    interval: 1m
    input_series:
      - {series: 'agentgpu_gpu_failed{instance="bad"}', values: 1x5}
      - {series: 'agentgpu_gpu_failed{instance="fine"}', values: 0x5}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuGpuFailed", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuRunsOrphaned
    interval: 1m
    input_series:
      - {series: 'agentgpu_program_orphans{instance="bad", program="tool_call@1a2b3c4d"}', values: 1x5}
      - {series: 'agentgpu_program_orphans{instance="deploying", program="tool_loop@1a2b3c4d"}', values: 0 0 9 0 0 9}
      - {series: 'agentgpu_program_orphans{instance="fine", program="reports"}', values: 9x5}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuRunsOrphaned", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuTableNearlyFull
    interval: 1m
    input_series:
      - {series: 'agentgpu_space_sessions{instance="bad", space="uid:1"}', values: 50x10}
      - {series: 'agentgpu_space_sessions{instance="bad", space="uid:2"}', values: 45x10}
      - {series: 'agentgpu_sessions_max{instance="bad"}', values: 100x10}
      - {series: 'agentgpu_space_sessions{instance="fine", space="uid:1"}', values: 50x10}
      - {series: 'agentgpu_space_sessions{instance="fine", space="uid:2"}', values: 35x10}
      - {series: 'agentgpu_sessions_max{instance="fine"}', values: 100x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuTableNearlyFull", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuQuotaNearlyUsed
    interval: 1m
    input_series:
      - {series: 'agentgpu_space_sessions{instance="bad", space="uid:1"}', values: 24x10}
      - {series: 'agentgpu_space_sessions_max{instance="bad", space="uid:1"}', values: 25x10}
      - {series: 'agentgpu_sessions_max{instance="bad"}', values: 100x10}
      - {series: 'agentgpu_space_sessions{instance="fine", space="uid:1"}', values: 95x10}
      - {series: 'agentgpu_space_sessions_max{instance="fine", space="uid:1"}', values: 100x10}
      - {series: 'agentgpu_sessions_max{instance="fine"}', values: 100x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuQuotaNearlyUsed", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuClientsNearLimit
    interval: 1m
    input_series:
      - {series: 'agentgpu_clients{instance="bad"}', values: 1000x10}
      - {series: 'agentgpu_clients_max{instance="bad"}', values: 1024x10}
      - {series: 'agentgpu_clients{instance="fine"}', values: 900x10}
      - {series: 'agentgpu_clients_max{instance="fine"}', values: 1024x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuClientsNearLimit", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuVersionsNearLimit
    interval: 1m
    input_series:
      - {series: 'agentgpu_program_versions{instance="bad"}', values: 4000x10}
      - {series: 'agentgpu_program_versions_max{instance="bad"}', values: 4096x10}
      - {series: 'agentgpu_program_versions{instance="fine"}', values: 3600x10}
      - {series: 'agentgpu_program_versions_max{instance="fine"}', values: 4096x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuVersionsNearLimit", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuRefusing
    interval: 1m
    input_series:
      - {series: 'agentgpu_steps_total{instance="bad", status="refused"}', values: 0+10x20}
      - {series: 'agentgpu_steps_total{instance="bad", status="applied"}', values: 0+90x20}
      - {series: 'agentgpu_draining{instance="bad"}', values: 0x20}
      - {series: 'agentgpu_steps_total{instance="fine", status="refused"}', values: 0+4x20}
      - {series: 'agentgpu_steps_total{instance="fine", status="applied"}', values: 0+96x20}
      - {series: 'agentgpu_draining{instance="fine"}', values: 0x20}
      - {series: 'agentgpu_steps_total{instance="also fine", status="refused"}', values: 0+10x20}
      - {series: 'agentgpu_steps_total{instance="also fine", status="applied"}', values: 0+90x20}
      - {series: 'agentgpu_draining{instance="also fine"}', values: 1x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuRefusing", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuSlowDecisions
    interval: 1m
    input_series:
      - {series: 'agentgpu_latency_seconds_bucket{instance="bad", le="0.134217728"}', values: 0+90x20}
      - {series: 'agentgpu_latency_seconds_bucket{instance="bad", le="0.536870912"}', values: 0+100x20}
      - {series: 'agentgpu_latency_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'agentgpu_sessions_max{instance="bad"}', values: 9x20}
      - {series: 'agentgpu_latency_seconds_bucket{instance="fine", le="0.134217728"}', values: 0+100x20}
      - {series: 'agentgpu_latency_seconds_bucket{instance="fine", le="0.536870912"}', values: 0+100x20}
      - {series: 'agentgpu_latency_seconds_bucket{instance="fine", le="+Inf"}', values: 0+100x20}
      - {series: 'agentgpu_sessions_max{instance="fine"}', values: 9x20}
      - {series: 'agentgpu_latency_seconds_bucket{instance="also fine", le="0.134217728"}', values: 0+90x20}
      - {series: 'agentgpu_latency_seconds_bucket{instance="also fine", le="0.536870912"}', values: 0+100x20}
      - {series: 'agentgpu_latency_seconds_bucket{instance="also fine", le="+Inf"}', values: 0+100x20}
      - {series: 'agentgpu_sessions_max{instance="also fine"}', values: 9x20}
      - {series: 'agentgpu_deadline_seconds{instance="also fine"}', values: 0.5x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuSlowDecisions", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuEventsLate
    interval: 1m
    input_series:
      - {series: 'agentgpu_events_total{instance="bad", fate="late"}', values: 0+20x20}
      - {series: 'agentgpu_events_total{instance="bad", fate="in_cohort"}', values: 0+980x20}
      - {series: 'agentgpu_events_total{instance="fine", fate="late"}', values: 0+5x20}
      - {series: 'agentgpu_events_total{instance="fine", fate="in_cohort"}', values: 0+995x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuEventsLate", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuTimersLate
    interval: 1m
    input_series:
      - {series: 'agentgpu_timer_lag_seconds{instance="bad"}', values: 2x5}
      - {series: 'agentgpu_timer_lag_seconds{instance="fine"}', values: 0 0 0 0 2 2}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuTimersLate", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuClientNotReading
    interval: 1m
    input_series:
      - {series: 'agentgpu_fullest_ring_ratio{instance="bad", ring="decision"}', values: 0.99x10}
      - {series: 'agentgpu_fullest_ring_ratio{instance="bad", ring="input"}', values: 1x10}
      - {series: 'agentgpu_fullest_ring_ratio{instance="fine", ring="decision"}', values: 0.1x10}
      - {series: 'agentgpu_fullest_ring_ratio{instance="fine", ring="input"}', values: 1x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuClientNotReading", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuQueueUnserved
    interval: 1m
    input_series:
      - {series: 'agentgpu_queue_waiting{instance="bad", queue="q"}', values: 3x10}
      - {series: 'agentgpu_queue_capacity{instance="bad", queue="q"}', values: 0x10}
      - {series: 'agentgpu_queue_waiting{instance="fine", queue="q"}', values: 3x10}
      - {series: 'agentgpu_queue_capacity{instance="fine", queue="q"}', values: 1x10}
      - {series: 'agentgpu_queue_waiting{instance="also fine", queue="q"}', values: 0x10}
      - {series: 'agentgpu_queue_capacity{instance="also fine", queue="q"}', values: 0x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuQueueUnserved", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuQueueBacklog
    interval: 1m
    input_series:
      - {series: 'agentgpu_queue_waiting{instance="bad", queue="q"}', values: 100+10x20}
      - {series: 'agentgpu_queue_capacity{instance="bad", queue="q"}', values: 4x20}
      - {series: 'agentgpu_queue_waiting{instance="fine", queue="q"}', values: 900-10x20}
      - {series: 'agentgpu_queue_capacity{instance="fine", queue="q"}', values: 4x20}
      - {series: 'agentgpu_queue_waiting{instance="also fine", queue="q"}', values: 30x20}
      - {series: 'agentgpu_queue_capacity{instance="also fine", queue="q"}', values: 4x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuQueueBacklog", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuJournalLagging
    interval: 1m
    input_series:
      - {series: 'agentgpu_journal_lag_seconds{instance="bad"}', values: 3x5}
      - {series: 'agentgpu_journal_lag_seconds{instance="fine"}', values: 0.002x5}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuJournalLagging", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuDiskNearlyFull
    interval: 1m
    input_series:
      - {series: 'agentgpu_journal_free_bytes{instance="bad"}', values: 2e9x10}
      - {series: 'agentgpu_journal_bytes{instance="bad"}', values: 2e9 2e9 5e8x8}
      - {series: 'agentgpu_journal_free_bytes{instance="fine"}', values: 4e9x10}
      - {series: 'agentgpu_journal_bytes{instance="fine"}', values: 2e9x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuDiskNearlyFull", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuReloadFailed
    interval: 1m
    input_series:
      - {series: 'agentgpu_reload_failed{instance="bad"}', values: 1x10}
      - {series: 'agentgpu_reload_failed{instance="fine"}', values: 1 1 1 0x7}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuReloadFailed", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuDrainingTooLong
    interval: 1m
    input_series:
      - {series: 'agentgpu_draining{instance="bad"}', values: 1x65}
      - {series: 'agentgpu_draining{instance="fine"}', values: 0x30 1x34}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuDrainingTooLong", alertstate="firing"})
        eval_time: 65m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuNoLeader
    interval: 1m
    input_series:
      - {series: 'agentgpu_cluster_has_leader{instance="bad"}', values: 0x5}
      - {series: 'agentgpu_cluster_has_database{instance="bad"}', values: 1x5}
      - {series: 'agentgpu_cluster_has_leader{instance="fine"}', values: 1 1 1 1 1 0}
      - {series: 'agentgpu_cluster_has_database{instance="fine"}', values: 1x5}
      - {series: 'agentgpu_cluster_has_leader{instance="no database"}', values: 0x5}
      - {series: 'agentgpu_cluster_has_database{instance="no database"}', values: 0x5}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuNoLeader", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuNoDatabase
    interval: 1m
    input_series:
      - {series: 'agentgpu_cluster_has_database{instance="bad"}', values: 0x5}
      - {series: 'agentgpu_cluster_has_database{instance="fine"}', values: 1 1 1 1 1 0}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuNoDatabase", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuOneCandidate
    interval: 1m
    input_series:
      - {series: 'agentgpu_cluster_is_leader{instance="bad"}', values: 1x20}
      - {series: 'agentgpu_cluster_candidates{instance="bad"}', values: 1x20}
      - {series: 'agentgpu_cluster_is_leader{instance="relay"}', values: 0x20}
      - {series: 'agentgpu_cluster_candidates{instance="relay"}', values: 1x20}
      - {series: 'agentgpu_cluster_is_leader{instance="fine"}', values: 1x20}
      - {series: 'agentgpu_cluster_candidates{instance="fine"}', values: 2x15 1x4}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuOneCandidate", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuAsynchronousStandby
    interval: 1m
    input_series:
      - {series: 'agentgpu_cluster_is_leader{instance="bad"}', values: 1x20}
      - {series: 'agentgpu_cluster_asynchronous_standby{instance="bad"}', values: 1x20}
      - {series: 'agentgpu_cluster_is_leader{instance="relay"}', values: 0x20}
      - {series: 'agentgpu_cluster_asynchronous_standby{instance="relay"}', values: 1x20}
      - {series: 'agentgpu_cluster_is_leader{instance="fine"}', values: 1x20}
      - {series: 'agentgpu_cluster_asynchronous_standby{instance="fine"}', values: 0x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuAsynchronousStandby", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuLostCommits
    interval: 1m
    input_series:
      - {series: 'agentgpu_cluster_is_leader{instance="bad"}', values: 1x5}
      - {series: 'agentgpu_cluster_lost_commits_timestamp_seconds{instance="bad"}', values: 0 0 120x3}
      - {series: 'agentgpu_cluster_is_leader{instance="fine"}', values: 1x5}
      - {series: 'agentgpu_cluster_lost_commits_timestamp_seconds{instance="fine"}', values: 0x5}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="AgentgpuLostCommits", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: AgentgpuDown, when the job has another name
    interval: 1m
    input_series:
      - {series: 'up{job="agents", instance="a"}', values: 1x5}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="AgentgpuDown", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{job="agentgpu"}', value: 1}]
