# Add this file to `rule_files` in prometheus.yml. None of these faults changes the output: they cost speed.
groups:
  - name: dspark
    rules:
      - alert: DSparkAcceptanceCollapsed
        expr: dspark_alarm{cause="acceptance"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} accepts almost no drafts"
          description: The server's log gives the likely cause. Run `dspark doctor` on the target and the drafter.

      - alert: DSparkDrafterGivesNaN
        expr: increase(dspark_nan_rounds_total[10m]) > 0 or ignoring (cause) dspark_alarm{cause="nan"} == 1
        labels: {severity: warning}
        annotations:
          summary: "The drafter of {{ $labels.model_name }} gives NaN"
          description: The usual cause is overflow in float16. Serve in bfloat16.

      - alert: DSparkCalibrationDrifted
        expr: dspark_alarm{cause="calibration"} == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The confidences of {{ $labels.model_name }} do not match its acceptance"
          description: The budget is badly spent. Policy auto corrects that, unless learn is false.

      - alert: DSparkStepsTooSlow
        expr: dspark_alarm{cause="latency"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Steps of {{ $labels.model_name }} that draft are over max_p99_step_ms"
          description: The server decodes plainly meanwhile. Admit fewer requests, or raise the limit.

      - alert: DSparkSlowerThanPlain
        expr: >
          (dspark_estimated_speedup < 0.95 or dspark_estimated_speedup + dspark_estimated_speedup_error < 1)
          and rate(dspark_steps_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} would be faster with no speculation"
          description: Read the start-up line. Only policy auto, in a mode that trims, can stop drafting.

      - alert: DSparkCostModelWrong
        expr: rate(dspark_step_error_seconds_total[10m]) > 0.5 * rate(dspark_step_seconds_total[10m])
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Step times of {{ $labels.model_name }} are far from those predicted"
          description: The profile is wrong and learn is false, or something else is using the device.

      - alert: DSparkStepsTurnedOff
        expr: dspark_info == 1 unless dspark_info{turned_off=""}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} runs without these steps: {{ $labels.turned_off }}"
          description: They failed the check at start, and the server's log says how. Please report it as a bug.

      - alert: DSparkControllerErrors
        expr: increase(dspark_controller_errors_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "dspark-plugin is failing on {{ $labels.model_name }}"
          description: Such steps verify every draft, as the stock engine does. The log holds the first traceback.
