# @package callbacks
# One logit per pixel or voxel, and masks of 0 and 1.
defaults:
  - /callbacks/lightmeter/binary@_here_
  - _self_

metrics:
  kind: binary_segmentation
