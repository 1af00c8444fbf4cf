# The DRIM paper's setting for Criteo. The widths of its layers are ours.
defaults: 1
model:
  type: drim
  cin_layers: [200, 200, 200]
  hidden_layers: [400, 400]
  residual_unit: bottleneck
  linear: false
train:
  batch_size: 4096
  learning_rate: 0.001
  table_optimizer: adam
  table_learning_rate: 0.001
  table_l2: 0.0001
