# @package callbacks
recorder:
  _target_: lightmeter.callbacks.RunRecorder
