# @package callbacks
# A column of real predictions per task. A NaN target is missing.
defaults:
  - /callbacks/lightmeter/_monitor@_here_
  - _self_

metrics:
  kind: multitask
  options:
    tasks: ??? # their names, or their count
