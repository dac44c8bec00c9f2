# @package callbacks
# Logits of (rows, classes, ...), and a class index per pixel or voxel.
defaults:
  - /callbacks/lightmeter/_logits@_here_
  - _self_

metrics:
  kind: segmentation
  options:
    class_dim: 1
    num_classes: null # for predicted labels
    exclude_classes: null # such as [0], to leave the background out of the means
