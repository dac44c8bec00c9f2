# @package callbacks
# What the classification presets share: how they read scores, and which labels are padding.
defaults:
  - /callbacks/lightmeter/_monitor@_here_
  - _self_

metrics:
  options:
    from_logits: assumed # which is checked; true to vouch for logits, false for probabilities
    soft_targets: false # true for binary targets between 0 and 1
    tasks: null
    mask_target: [-1, -100]
