# @package callbacks
best:
  _target_: lightmeter.callbacks.BestMetrics
  monitor: val/loss
  mode: null # only for a term, or a key that the module logs itself
