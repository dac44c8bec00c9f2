# Tells a sweep's jobs what varies, and its parent run when it is over.
lightmeter_sweeps:
  _target_: lightmeter.configs.sweeps.SweepAnnouncer
