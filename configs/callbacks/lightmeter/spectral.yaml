# @package callbacks
# A spectrum per row. A NaN bin is missing.
defaults:
  - /callbacks/lightmeter/_monitor@_here_
  - _self_

metrics:
  kind: spectral
  options:
    tasks: null
