# @package callbacks
threshold:
  _target_: lightmeter.callbacks.ThresholdTuner
  objective: f_beta # or cost, recall, precision
  beta: 1
  at_least: null # the recall or precision that is required
  heads: null
  dataloader: null
