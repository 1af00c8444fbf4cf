# Criteo 1TB as MLPerf's DLRM benchmark sizes it, with no table above 40 million rows.
name: criteo
data:
  train: s3://BUCKET/criteo/train
  valid: s3://BUCKET/criteo/valid
  label: label
  lanes: 64
model:
  embedding_dim: 128
train:
  epochs: 1
  batch_size: 65536
checkpoint:
  path: s3://BUCKET/runs
features:
  I1: {kind: number, encoding: log}
  I2: {kind: number, encoding: log}
  I3: {kind: number, encoding: log}
  I4: {kind: number, encoding: log}
  I5: {kind: number, encoding: log}
  I6: {kind: number, encoding: log}
  I7: {kind: number, encoding: log}
  I8: {kind: number, encoding: log}
  I9: {kind: number, encoding: log}
  I10: {kind: number, encoding: log}
  I11: {kind: number, encoding: log}
  I12: {kind: number, encoding: log}
  I13: {kind: number, encoding: log}
  C1: {kind: id, encoding: hash, size: 40000000}
  C2: {kind: id, encoding: hash, size: 39060}
  C3: {kind: id, encoding: hash, size: 17295}
  C4: {kind: id, encoding: hash, size: 7424}
  C5: {kind: id, encoding: hash, size: 20265}
  C6: {kind: id, encoding: hash, size: 3}
  C7: {kind: id, encoding: hash, size: 7122}
  C8: {kind: id, encoding: hash, size: 1543}
  C9: {kind: id, encoding: hash, size: 63}
  C10: {kind: id, encoding: hash, size: 40000000}
  C11: {kind: id, encoding: hash, size: 3067956}
  C12: {kind: id, encoding: hash, size: 405282}
  C13: {kind: id, encoding: hash, size: 10}
  C14: {kind: id, encoding: hash, size: 2209}
  C15: {kind: id, encoding: hash, size: 11938}
  C16: {kind: id, encoding: hash, size: 155}
  C17: {kind: id, encoding: hash, size: 4}
  C18: {kind: id, encoding: hash, size: 976}
  C19: {kind: id, encoding: hash, size: 14}
  C20: {kind: id, encoding: hash, size: 40000000}
  C21: {kind: id, encoding: hash, size: 40000000}
  C22: {kind: id, encoding: hash, size: 40000000}
  C23: {kind: id, encoding: hash, size: 590152}
  C24: {kind: id, encoding: hash, size: 12973}
  C25: {kind: id, encoding: hash, size: 108}
  C26: {kind: id, encoding: hash, size: 36}
