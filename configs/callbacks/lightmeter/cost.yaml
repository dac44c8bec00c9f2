# @package callbacks
# One logit per target of 0 or 1, judged by what its errors cost.
defaults:
  - /callbacks/lightmeter/_logits@_here_
  - _self_

metrics:
  kind: cost
  options:
    threshold: null # 0.5
    matrix: ??? # such as {fp_cost: 1, fn_cost: 20}
