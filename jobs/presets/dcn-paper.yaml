# The DCN paper's setting for Criteo.
defaults: 1
number_encoding: log
model:
  type: dcn
  field_widths: paper
  cross_layers: 6
  hidden_layers: [1024, 1024]
  batch_norm: true
  dropout: 0
  linear: false
train:
  batch_size: 512
  learning_rate: 0.001
  table_optimizer: adam
  table_learning_rate: 0.001
  table_l2: 0
  clip_norm: 100
