# @package callbacks
# What all presets share. Every option is listed, so that an override needs no `+`.
defaults:
  - /callbacks/lightmeter/_unused@_global_.hydra.callbacks
  - _self_

metrics:
  _target_: lightmeter.callbacks.MetricMonitor
  kind: ???
  metrics: null # the kind's defaults; a list replaces them
  options:
    task_weights: null
    per_sample: null # true scores each row alone, and averages the rows
  preds: preds
  targets: targets
  extras: null
  classes: null
  groups: null
  target_mean: null
  target_scale: null
  scaled_stages: [train, val, test]
  shift: 0
  intervals: null # such as 0.95
  stages: null # all; or a list, or a mapping that gives each its own metrics and paths
  prefix: ""
  prog_bar: [train/loss_step, val/loss]
  x_axis: step
  all_keys: false # true also logs each class's values
  drop_padding: true
