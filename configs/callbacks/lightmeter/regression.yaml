# @package callbacks
# One real prediction per row. A NaN target is missing.
defaults:
  - /callbacks/lightmeter/_monitor@_here_
  - _self_

metrics:
  kind: regression
  options:
    tasks: null
