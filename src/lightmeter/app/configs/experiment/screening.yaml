# @package _global_
defaults:
  - override /callbacks:
      - lightmeter/cost
      - lightmeter/best
      - lightmeter/threshold
      - lightmeter/report
      - lightmeter/recorder

experiment_name: screening

model:
  _target_: lightmeter.examples.screening.ScreeningModel
  matrix: ${callbacks.metrics.options.matrix}
  hidden: 16
  lr: 0.003
data:
  _target_: lightmeter.examples.screening.BiopsyData
  batch_size: 16

callbacks:
  metrics:
    options:
      matrix:
        fp_cost: follow_up
        fn_cost: late_treatment
        defaults: {follow_up: 1, late_treatment: 20}
    intervals: 0.95
  best:
    monitor: val/savings
  threshold:
    objective: cost
