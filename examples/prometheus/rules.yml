# Alerts on the middleware's metrics. Name this file under `rule_files` in prometheus.yml.
# They split by a label named `team` (the `labels` setting). Without it they cover each job as a whole.
groups:
  - name: headroom
    rules:
      # Losses that no remedy would win back are left out, and so is what a holdout loses by design.
      - record: team_remedy:headroom_lost_cost:increase1h
        expr: |
          sum by (job, headroom_label_team, headroom_cache_remedy) (
            increase(headroom_lost_cost_total{headroom_cache_remedy!="none", headroom_holdout_arm!="holdout"}[1h])
          )

      - record: team:headroom_input_tokens:rate5m
        expr: sum by (job, headroom_label_team) (rate(headroom_tokens_total{headroom_token_kind!="output"}[5m]))

      # A counter that has never counted has no series, so it is given a zero.
      - record: team:headroom_read_tokens:rate5m
        expr: |
          sum by (job, headroom_label_team) (rate(headroom_tokens_total{headroom_token_kind="cache_read"}[5m]))
          or 0 * team:headroom_input_tokens:rate5m

      - alert: HeadroomLosingMoney
        # Over a dollar an hour, and over a fifth of what the team spends.
        expr: |
          team_remedy:headroom_lost_cost:increase1h > 1
          > on (job, headroom_label_team) group_left ()
          0.2 * sum by (job, headroom_label_team) (increase(headroom_cost_total[1h]))
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ or $labels.headroom_label_team $labels.job }} lost ${{ printf "%.2f" $value }} to cache misses
            in the last hour. The remedy is {{ $labels.headroom_cache_remedy }}.
          description: Run `headroom-middleware report` on the spans to find the application and the place.

      - alert: HeadroomHitRateFell
        # Twenty points below the six hours before, with enough traffic to judge by.
        expr: |
          (
            sum_over_time(team:headroom_read_tokens:rate5m[6h] offset 30m)
              / sum_over_time(team:headroom_input_tokens:rate5m[6h] offset 30m)
            - sum_over_time(team:headroom_read_tokens:rate5m[15m])
              / sum_over_time(team:headroom_input_tokens:rate5m[15m])
          ) > 0.2
          and avg_over_time(team:headroom_input_tokens:rate5m[15m]) > 100
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The cache hit rate of {{ or $labels.headroom_label_team $labels.job }} fell
            by {{ $value | humanizePercentage }} of its input.
          description: Look for a deploy that changed a prompt, its tools, the model or the gateway's routing.

      # In the two alerts below, `unless` catches the first count, which `increase` cannot see.
      - alert: HeadroomEditRefused
        # Once is enough: a refused edit is then paused for 15 minutes, and saves nothing.
        expr: |
          sum by (job, gen_ai_request_model, headroom_edit) (
            increase(headroom_retries_total[20m]) > 0
            or (headroom_retries_total unless headroom_retries_total offset 20m)
          )
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.job }} refused the edit {{ $labels.headroom_edit }} for {{ $labels.gen_ai_request_model }},
            so requests were sent again without it.
          description: See that the gateway's typed models and its provider accept cache fields.

      - alert: HeadroomErrors
        expr: |
          sum by (job, headroom_error_stage) (
            increase(headroom_errors_total[10m]) > 0
            or (headroom_errors_total unless headroom_errors_total offset 10m)
          )
        labels:
          severity: warning
        annotations:
          summary: The middleware in {{ $labels.job }} fails at the stage {{ $labels.headroom_error_stage }}.
          description: Requests go on, but may not cache. The spans name the exception in headroom.error.types.
