# Prometheus alert rules. docs/operating.md says what to do about each.
groups:
  - name: harmony-sse
    rules:
      - alert: HarmonyTurnsAreLost
        expr: >-
          sum(rate(harmony_sse_responses_total{outcome=~"empty|error"}[10m]))
          / sum(rate(harmony_sse_responses_total[10m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of gpt-oss turns end empty or in an error.
      - alert: HarmonyUpstreamFails
        expr: >-
          sum by (cause) (rate(harmony_sse_turns_total{cause=~"upstream_.*|stalled|out_of_descriptors"}[5m])) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Requests fail on the way to the engine: {{ $labels.cause }}."
      - alert: HarmonyRecoveriesAreOverBudget
        expr: sum(increase(harmony_sse_recoveries_total{result="over_budget"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: So many turns fail that some are no longer recovered.
      - alert: HarmonyProtectionIsReduced
        expr: >-
          sum by (reason) (rate(harmony_sse_unprotected_total{reason=~"no_vocabulary|no_token_ids|too_large"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests go with less protection than they could have: {{ $labels.reason }}."
      - alert: HarmonyAddsLatency
        expr: histogram_quantile(0.99, sum by (le) (rate(harmony_sse_added_seconds_bucket[10m]))) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One request in a hundred waits over 250 ms in harmony-sse before its first token.
      - alert: HarmonyHasABug
        expr: sum(increase(harmony_sse_turns_total{cause="internal_error"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: harmony-sse itself failed. Its log has the traceback.
