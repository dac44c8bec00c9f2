# @package _global_
defaults:
  - override /callbacks:
      - lightmeter/segmentation
      - lightmeter/best
      - lightmeter/report
      - lightmeter/recorder

experiment_name: segmentation

model:
  _target_: lightmeter.examples.segmentation.SegmentationModel
  channels: 16
  lr: 0.01
data:
  _target_: lightmeter.examples.segmentation.SceneData
  batch_size: 16

callbacks:
  metrics:
    classes: [background, even, odd]
    options:
      exclude_classes: [0]
      mask_target: 255
    prog_bar: [train/loss_step, val/dice]
    intervals: 0.95
  best:
    monitor: val/dice
