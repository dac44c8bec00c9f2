# @package callbacks
# Predictions and targets by head. Classification heads give logits.
defaults:
  - /callbacks/lightmeter/_logits@_here_
  - _self_

metrics:
  kind: ??? # by head, such as {digit: multiclass, odd: binary}
  heads: null # by head, a list that replaces its kind's defaults
