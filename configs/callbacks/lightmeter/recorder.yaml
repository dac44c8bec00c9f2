# @package callbacks
defaults:
  - /callbacks/lightmeter/_sweeps@_global_.hydra.callbacks
  - _self_

recorder:
  _target_: lightmeter.callbacks.RunRecorder
  parent: null # a name for the parent run
  repeats: [seed, fold] # runs that differ only in these keys are one setting
