# A Prometheus rule file, which the chart also installs as a PrometheusRule.
groups:
  - name: gossipjob-jobs
    rules:
      - alert: GossipJobFailed
        expr: group by (namespace, gossipjob) (gossipjob_state{state="Failed"} == 1)
        labels: {severity: warning}
        annotations:
          summary: A job has failed.
          description: The operator has given up on {{ $labels.namespace }}/{{ $labels.gossipjob }}.
          runbook_url: docs/runbooks.md#gossipjobfailed

      - alert: GossipJobStalled
        # Either its workers answer and take no steps, or it has trained and lost them all.
        expr: |
          (
            group by (namespace, gossipjob) (gossip_phase{phase!="finished"} == 1)
            or
            group by (namespace, gossipjob) (
              gossipjob_furthest_step > 0 and ignoring (state) gossipjob_state{state="Pending"} == 1
            )
          )
          unless
          group by (namespace, gossipjob) (rate(gossip_steps_total[5m]) > 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A job has stopped training.
          description: No worker of {{ $labels.namespace }}/{{ $labels.gossipjob }} has taken a step for 10 minutes or more.
          runbook_url: docs/runbooks.md#gossipjobstalled

      - alert: GossipJobOverflowStorm
        # The scale collapses, or swings so that many steps are lost. It may search for its level at first.
        expr: |
          (
            gossip_loss_scale < max_over_time(gossip_loss_scale[5m]) / 100
            or
            increase(gossip_overflows_total[5m]) > 5 + increase(gossip_steps_total[5m]) / 10
          )
          and min_over_time(gossip_steps_total[5m]) > 100
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A worker's fp16 gradients keep overflowing.
          description: Worker {{ $labels.worker }} of {{ $labels.namespace }}/{{ $labels.gossipjob }} has lost a tenth of its steps, or its loss scale has fallen 100-fold, in 5 minutes.
          runbook_url: docs/runbooks.md#gossipjoboverflowstorm

      - alert: GossipJobGradNormExploding
        # The window is shorter than `for`, so one spike does not fire it.
        expr: |
          rate(gossip_step_grad_norm_sum[3m]) / rate(gossip_step_grad_norm_count[3m])
          / on (namespace, gossipjob) group_left ()
          (
            sum by (namespace, gossipjob) (increase(gossip_step_grad_norm_sum[1h] offset 15m))
            /
            sum by (namespace, gossipjob) (increase(gossip_step_grad_norm_count[1h] offset 15m))
          )
          > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A worker's grad norm has grown tenfold.
          description: Worker {{ $labels.worker }} of {{ $labels.namespace }}/{{ $labels.gossipjob }} has a mean grad norm {{ $value | humanize }} times the job's earlier one.
          runbook_url: docs/runbooks.md#gossipjobgradnormexploding

      - alert: GossipJobWorkerIsolated
        # It has no edge, or is on the smaller side of a partition. A job of one worker is exempt.
        expr: |
          (
            (gossip_members unless ignoring (peer) gossip_peer_up == 1)
            or
            gossip_members <= on (namespace, gossipjob) group_left () count by (namespace, gossipjob) (gossip_members) / 2
          )
          and on (namespace, gossipjob) count by (namespace, gossipjob) (gossip_members) > 1
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: A worker is cut off from its job.
          description: Worker {{ $labels.worker }} of {{ $labels.namespace }}/{{ $labels.gossipjob }} has no edge, or sees at most half of the job's workers.
          runbook_url: docs/runbooks.md#gossipjobworkerisolated

      - alert: GossipJobReplicasDrifting
        expr: |
          quantile by (namespace, gossipjob) (0.5, gossip_consensus_distance_ratio) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A job's workers no longer agree on the weights.
          description: In {{ $labels.namespace }}/{{ $labels.gossipjob }}, peers' weights differ by {{ $value | humanizePercentage }} of their norm.
          runbook_url: docs/runbooks.md#gossipjobreplicasdrifting

      - alert: GossipJobStraggler
        expr: |
          rate(gossip_steps_total[5m])
          / on (namespace, gossipjob) group_left ()
          quantile by (namespace, gossipjob) (0.5, rate(gossip_steps_total[5m]))
          < 0.5
          and ignoring (phase) gossip_phase{phase="stepping"} == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: A worker is far slower than the rest of its job.
          description: Worker {{ $labels.worker }} of {{ $labels.namespace }}/{{ $labels.gossipjob }} steps at {{ $value | humanizePercentage }} of the median speed.
          runbook_url: docs/runbooks.md#gossipjobstraggler

      - alert: GossipJobCheckpointStale
        # The five minutes are for writing a large checkpoint.
        expr: |
          max by (namespace, gossipjob) (
            gossip_checkpoint_age_seconds > 3 * gossip_checkpoint_interval_seconds + 300
            and ignoring (phase) gossip_phase{phase="stepping"} == 1
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job is not saving checkpoints.
          description: If {{ $labels.namespace }}/{{ $labels.gossipjob }} lost all its workers now, it would lose {{ $value | humanizeDuration }} of training.
          runbook_url: docs/runbooks.md#gossipjobcheckpointstale

  - name: gossipjob-operator
    rules:
      - alert: GossipJobOperatorDown
        expr: absent(gossipjob_reconcile_errors_total)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The gossipjob operator does not answer.
          description: Jobs train on, but lost workers are not replaced and new jobs do not start.
          runbook_url: docs/runbooks.md#gossipjoboperatordown
