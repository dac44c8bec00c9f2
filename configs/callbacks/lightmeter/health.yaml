# @package callbacks
# Gradient norms, learning rates, speed and memory. It needs no other preset.
health:
  _target_: lightmeter.callbacks.HealthMonitor
