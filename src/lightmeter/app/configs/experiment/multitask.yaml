# @package _global_
defaults:
  - override /callbacks:
      - lightmeter/multitask
      - lightmeter/best
      - lightmeter/report
      - lightmeter/recorder

experiment_name: multitask

model:
  _target_: lightmeter.examples.multitask.MultitaskModel
  hidden: 32
  lr: 0.003
data:
  _target_: lightmeter.examples.multitask.DiabetesData
  batch_size: 16
  hidden_share: 0.3
  censored_share: 0.1

callbacks:
  metrics:
    metrics: [bounded-rmse, bounded-mae, r2, spearman]
    options:
      tasks: [hdl, triglycerides, glucose, progression]
    target_mean: datamodule.target_mean
    target_scale: datamodule.target_scale
    intervals: 0.95
