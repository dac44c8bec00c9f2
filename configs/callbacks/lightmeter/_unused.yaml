# Warns if the app never builds the preset.
lightmeter:
  _target_: lightmeter.configs.unused.UnusedPreset
