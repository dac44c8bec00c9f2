# @package _global_
defaults:
  - override /callbacks:
      - lightmeter/multiclass
      - lightmeter/best
      - lightmeter/recorder

experiment_name: language

model:
  _target_: lightmeter.examples.language.LanguageModel
  pretrained: distilbert/distilgpt2
  lr: 5e-5
data:
  _target_: lightmeter.examples.language.HelpTopics
  pretrained: ${model.pretrained}
  batch_size: 4
  max_tokens: 48

trainer:
  max_epochs: 1
  limit_train_batches: 20
  log_every_n_steps: 5

callbacks:
  metrics:
    metrics: [accuracy, perplexity]
    preds: outputs.logits
    targets: batch.labels
    shift: 1
    extras: {batch_size: batch.tokens}
