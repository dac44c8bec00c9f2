# @package callbacks
# Figures, tables and an HTML report of the best validation epoch and of test.
report:
  _target_: lightmeter.callbacks.MetricReport
  stages: [val, test]
  from_logits: ${oc.select:..metrics.options.from_logits,null} # as the monitor's preset says
  max_figures: 40
  dirpath: null # the run's own folder
