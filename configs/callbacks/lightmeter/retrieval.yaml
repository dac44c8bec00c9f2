# @package callbacks
# A score per query and candidate, with a gain for each, or the index of the relevant one.
defaults:
  - /callbacks/lightmeter/_monitor@_here_
  - _self_

metrics:
  kind: retrieval
  options:
    k: 10 # null for all candidates
    mask_target: [-1, -100]
