# @package callbacks
# What the classification presets share: how they read scores, and which labels are padding.
defaults:
  - /callbacks/lightmeter/_monitor@_here_
  - _self_

metrics:
  options:
    from_logits: true # false for probabilities
    tasks: null
    mask_target: [-1, -100]
