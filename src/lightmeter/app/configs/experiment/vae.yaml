# @package _global_
defaults:
  - override /callbacks:
      - lightmeter/loss
      - lightmeter/best
      - lightmeter/report
      - lightmeter/recorder

experiment_name: vae

model:
  _target_: lightmeter.examples.vae.Autoencoder
  hidden: 128
  latent: 8
  beta: 0.25
  lr: 0.003
data:
  _target_: lightmeter.examples.digits.DigitsData
  batch_size: 32

callbacks:
  metrics:
    prog_bar: [train/loss_step, val/recon, val/kl]
