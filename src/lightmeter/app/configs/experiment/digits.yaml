# @package _global_
defaults:
  - override /callbacks:
      - lightmeter/multihead
      - lightmeter/best
      - lightmeter/threshold
      - lightmeter/report
      - lightmeter/recorder

experiment_name: digits

model:
  _target_: lightmeter.examples.digits.DigitsModel
  hidden: 64
  lr: 0.003
data:
  _target_: lightmeter.examples.digits.DigitsData
  batch_size: 32

callbacks:
  metrics:
    kind: {digit: multiclass, odd: binary}
    prog_bar: [train/loss_step, val/digit/accuracy]
    intervals: 0.95
  best:
    monitor: val/digit/f1
