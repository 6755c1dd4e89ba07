# Prometheus alert rules for agentgpud. Its scrape job must be named agentgpu.
groups:
  - name: agentgpu
    rules:
      - alert: AgentgpuDown
        expr: up{job="agentgpu"} == 0 or absent(up{job="agentgpu"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape agentgpud.
          action: >-
            Read `systemctl status agentgpu` and its log. If it runs, check `--metrics`, and that the scrape
            job is named `agentgpu`.

      - alert: AgentgpuStuck
        expr: agentgpu_heartbeat_age_seconds > 5
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The engine has had no heartbeat for over 5 s.
          action: Look for a hung disk or GPU with `agentgpuctl doctor` and `dmesg`, then restart the daemon.

      - alert: AgentgpuRestarting
        expr: changes(process_start_time_seconds[15m]) > 2 and on (job, instance) agentgpu_info
        labels: {severity: warning}
        annotations:
          summary: The daemon has started more than twice in 15 minutes.
          action: The log has each cause. Exit code 4 is a failed write, and 5 a damaged journal.

      - alert: AgentgpuGpuFailed
        expr: agentgpu_gpu_failed == 1
        labels: {severity: warning}
        annotations:
          summary: The daemon came back from a failure of the GPU.
          action: >-
            `agentgpuctl status` has the cause and the engine in use. Restart the daemon once the GPU is well.

      - alert: AgentgpuRunsOrphaned
        expr: sum without (program) (agentgpu_program_orphans{program=~"tool_(loop|call)@.+"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Runs of the Python package need a process, and none carries them out.
          action: >-
            `agentgpuctl runs` shows them as orphaned. Start a process that serves their agents.

      - alert: AgentgpuTableNearlyFull
        expr: sum without (space) (agentgpu_space_sessions) / agentgpu_sessions_max > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Running and kept sessions fill over 90% of the table.
          action: >-
            Find leftovers with `agentgpuctl sessions --orphans --older-than 1h` and close them, or raise
            `--max-sessions`.

      - alert: AgentgpuQuotaNearlyUsed
        expr: >-
          agentgpu_space_sessions / (agentgpu_space_sessions_max < ignoring (space) group_left ()
          agentgpu_sessions_max) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A namespace has over 90% of its quota of sessions.
          action: As root, list them with `agentgpuctl --user USER sessions`, or raise `--quota-sessions`.

      - alert: AgentgpuClientsNearLimit
        expr: agentgpu_clients / agentgpu_clients_max > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 90% of the places for clients are taken.
          action: >-
            `agentgpuctl clients` shows who holds them. One client can drive any number of sessions.

      - alert: AgentgpuVersionsNearLimit
        expr: agentgpu_program_versions / agentgpu_program_versions_max > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 90% of the places for program versions are taken.
          action: >-
            `agentgpuctl programs` shows them. `unload` unused programs, and close the sessions that keep old
            versions alive.

      - alert: AgentgpuRefusing
        expr: >-
          sum without (status) (rate(agentgpu_steps_total{status="refused"}[5m])) / sum without (status)
          (rate(agentgpu_steps_total[5m])) > 0.05 unless agentgpu_draining == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the steps are refused.
          action: >-
            Each refusal gives its client the reason. Usual ones are a full table, a quota, and a session that
            has been forgotten.

      - alert: AgentgpuSlowDecisions
        expr: >-
          histogram_quantile(0.99, rate(agentgpu_latency_seconds_bucket[5m])) > 0.25 + 2 *
          (agentgpu_deadline_seconds or 0 * agentgpu_sessions_max)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The 99th percentile of latency is over 250 ms, plus twice any deadline.
          action: >-
            In `agentgpuctl top`, slow commits point to the disk, and full input rings to an engine that lacks
            a core.

      - alert: AgentgpuEventsLate
        expr: >-
          sum without (fate) (rate(agentgpu_events_total{fate="late"}[5m])) / sum without (fate)
          (rate(agentgpu_events_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of the events start after the policy's deadline.
          action: Give the engine a core of its own with `--engine-cpu`, or lengthen `--deadline`.

      - alert: AgentgpuTimersLate
        expr: agentgpu_timer_lag_seconds > 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Timers fire over 1 s late.
          action: The engine is overloaded or waits for the disk; `agentgpuctl top` shows which.

      - alert: AgentgpuClientNotReading
        expr: agentgpu_fullest_ring_ratio{ring="decision"} > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A client has left its ring of decisions over 90% full.
          action: >-
            `agentgpuctl clients` names the process. Its sessions wait until it reads or ends; other clients
            go on.

      - alert: AgentgpuQueueUnserved
        expr: agentgpu_queue_waiting > 0 and agentgpu_queue_capacity == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Calls wait in a queue that no worker serves.
          action: Start a worker, as a user of that namespace. `agentgpuctl queues` shows both.

      - alert: AgentgpuQueueBacklog
        expr: >-
          agentgpu_queue_waiting > 10 * (agentgpu_queue_capacity > 0) and deriv(agentgpu_queue_waiting[10m])
          >= 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A queue has over ten times what its workers can hold, and is not shrinking.
          action: Add workers or capacity. If `held` stays at `capacity` and nothing moves, the workers hang.

      - alert: AgentgpuJournalLagging
        expr: agentgpu_journal_lag_seconds > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Steps wait over 1 s for the disk, and so do their decisions.
          action: Find what else loads that disk, or move the state folder to a faster one.

      - alert: AgentgpuDiskNearlyFull
        expr: agentgpu_journal_free_bytes < max_over_time(agentgpu_journal_bytes[1h]) + 2 ^ 30
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The state folder's disk has less room than the journal's size plus 1 GiB.
          action: >-
            Make room now: compaction writes a second file, and a failed write stops the daemon. Never delete
            the journal's files.

      - alert: AgentgpuReloadFailed
        expr: agentgpu_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The last reload failed, so the earlier programs still run.
          action: >-
            The log names the file and line. Mend it and reload, since a restart would meet the same mistake.

      - alert: AgentgpuDrainingTooLong
        expr: agentgpu_draining == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The daemon has refused new sessions for an hour, for a drain.
          action: >-
            `agentgpuctl programs` shows what still runs. Restart the daemon, or run `agentgpuctl drain
            --cancel`.

      - alert: AgentgpuNoLeader
        expr: agentgpu_cluster_has_leader == 0 and agentgpu_cluster_has_database == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A machine of a cluster has no leader, so its clients get no decisions.
          action: >-
            `agentgpuctl cluster status` shows each machine's problem. Start a machine that may lead, or open the
            leader's port to this one.

      - alert: AgentgpuNoDatabase
        expr: agentgpu_cluster_has_database == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A machine of a cluster cannot use the database.
          action: >-
            `agentgpuctl status` has the cause. See whether PostgreSQL runs, has room and takes writes. The
            machine then goes on by itself.

      - alert: AgentgpuOneCandidate
        expr: agentgpu_cluster_is_leader == 1 and agentgpu_cluster_candidates < 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No other machine could take the lead.
          action: Start another machine, without `--never-lead`.

      - alert: AgentgpuAsynchronousStandby
        expr: agentgpu_cluster_is_leader == 1 and agentgpu_cluster_asynchronous_standby == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The database's standby is asynchronous, so promoting it can lose decisions.
          action: Name it in PostgreSQL's `synchronous_standby_names`, or never promote it.

      - alert: AgentgpuLostCommits
        expr: >-
          agentgpu_cluster_is_leader == 1 and time() - (agentgpu_cluster_lost_commits_timestamp_seconds > 0) <
          86400
        labels: {severity: critical}
        annotations:
          summary: The database has lost commits within the last day, so some tools may have run twice.
          action: >-
            `agentgpuctl cluster status` says when. Check what the runs of that time did, and fail over only to a
            synchronous standby.
