# @package callbacks
model:
  _target_: lightmeter.callbacks.BestModel
  register: null # a name in MLflow's model registry
