# @package callbacks
# A logit per label. All labels are pooled unless options.tasks names or counts them.
defaults:
  - /callbacks/lightmeter/_logits@_here_
  - _self_

metrics:
  kind: multilabel
  options:
    threshold: null # 0.5
