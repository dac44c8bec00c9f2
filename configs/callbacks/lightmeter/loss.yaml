# @package callbacks
# The loss, and every other float that a step returns.
defaults:
  - /callbacks/lightmeter/_monitor@_here_
  - _self_

metrics:
  kind: loss
