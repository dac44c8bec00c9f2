# @package callbacks
# One logit per target of 0 or 1.
defaults:
  - /callbacks/lightmeter/_logits@_here_
  - _self_

metrics:
  kind: binary
  options:
    threshold: null # 0.5
