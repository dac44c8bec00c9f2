# @package logger
tensorboard:
  _target_: lightmeter.loggers.TensorBoardLogger
  save_dir: ${oc.select:paths.log_dir,logs}/tensorboard
  name: ${oc.select:experiment_name,lightning_logs}
  version: null
  resume: true
