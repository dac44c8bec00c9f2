# @package logger
defaults:
  - /logger/lightmeter/mlflow@_here_
  - /logger/lightmeter/tensorboard@_here_
