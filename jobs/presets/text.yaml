# DRIM on the n-grams of each --text column.
needs_text: true
model: {type: drim}
