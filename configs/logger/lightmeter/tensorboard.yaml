tensorboard:
  _target_: lightmeter.loggers.TensorBoardLogger
  save_dir: logs/tensorboard
  name: lightning_logs
  version: null
  resume: true
