# DRIM on the UCI credit default data.
label: default_payment_next_month
ignore: [ID]
kinds:
  id: [SEX, EDUCATION, MARRIAGE]
model: {type: drim}
