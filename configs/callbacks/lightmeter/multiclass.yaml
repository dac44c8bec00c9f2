# @package callbacks
# A logit per class, and a class index per target.
defaults:
  - /callbacks/lightmeter/_logits@_here_
  - _self_

metrics:
  kind: multiclass
  options:
    class_dim: -1 # 1 for segmentation maps
