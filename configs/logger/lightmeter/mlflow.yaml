# @package logger
mlflow:
  _target_: lightmeter.loggers.MLflowLogger
  experiment_name: ${oc.select:experiment_name,null} # else MLFLOW_EXPERIMENT_NAME, else lightning_logs
  run_name: null
  tracking_uri: null # MLFLOW_TRACKING_URI, else mlflow.db in store_dir
  store_dir: ${oc.select:paths.log_dir,.}
  save_dir: ${oc.select:paths.log_dir,logs}/mlflow
  tags: null
  log_model: false
  log_system_metrics: null # as MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING says
  offline: false
  resume: true
